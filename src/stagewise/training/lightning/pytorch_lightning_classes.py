"""Lets objects from `pytorch_lightning` work with a trainer from `lightning.pytorch`.

The two packages are copies of the same code, so neither one's classes are instances of the other's. An object is
adopted by giving it a class that derives from both, with the methods of `lightning.pytorch` behind the user's own.
"""

import functools
import importlib
import sys
import types
from typing import Any, TypeVar

import lightning
from lightning.fabric.utilities import AttributeDict

from stagewise.errors import StagewiseError

Adopted = TypeVar("Adopted")

_NEW_NAMES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}
_ROLES = ("LightningModule", "LightningDataModule", "Callback", "Logger")
_ORIGINAL = "_class_as_imported"


def under_new_name(dotted_name: str) -> str:
    package, dot, rest = dotted_name.partition(".")
    return _NEW_NAMES.get(package, package) + dot + rest


def _is_old(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _NEW_NAMES


def adopted_class(cls: type) -> type:
    """Return a subclass that works with `lightning.pytorch`, or the class itself if it needs none."""
    return _adopted_class(cls)


@functools.cache
def _adopted_class(cls: type) -> type:
    old_bases = [base for base in cls.__mro__ if _is_old(base)]
    if not any(base.__name__ in _ROLES for base in old_bases):
        return cls
    _refuse_version_mismatch()
    twins = [getattr(importlib.import_module(under_new_name(base.__module__)), base.__name__) for base in old_bases]
    if all(issubclass(cls, twin) for twin in twins):
        return cls
    members = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,  # checkpoints key callbacks and data modules by it
        "__reduce_ex__": _reduce,
        _ORIGINAL: cls,
    }
    if hasattr(cls, "configure_callbacks"):
        members["configure_callbacks"] = functools.wraps(cls.configure_callbacks)(_adopting_callbacks(cls))
    bases = (*twins, *old_bases) if _is_old(cls) else (cls, *twins, *old_bases)
    return types.new_class(cls.__name__, bases, exec_body=lambda namespace: namespace.update(members))


def _refuse_version_mismatch() -> None:
    old, new = sys.modules["pytorch_lightning"].__version__, lightning.__version__
    if old.split(".")[:2] != new.split(".")[:2]:
        raise StagewiseError(
            f"pytorch_lightning is {old}, but lightning is {new}, and they must be the same release. "
            f"Run: pip install pytorch-lightning=={new}"
        )


def _adopting_callbacks(cls: Any) -> Any:
    def configure_callbacks(module: Any) -> list[Any]:
        callbacks = cls.configure_callbacks(module) or []
        return [adopt(callback) for callback in (callbacks if isinstance(callbacks, list | tuple) else [callbacks])]

    return configure_callbacks


def _reduce(instance: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle the instance by its original class, as pickle looks classes up by name."""
    return _new_instance, (getattr(instance, _ORIGINAL),), instance.__getstate__()


def _new_instance(cls: type) -> Any:
    return object.__new__(adopted_class(cls))


def adopt(instance: Adopted) -> Adopted:
    """Change the object's class in place if it comes from `pytorch_lightning`, and return the object."""
    cls = adopted_class(type(instance))
    if cls is not type(instance):
        object.__setattr__(instance, "__class__", cls)
        for value in vars(instance).values():
            if _is_old(type(value)) and type(value).__name__ == AttributeDict.__name__:  # hyperparameters
                object.__setattr__(value, "__class__", AttributeDict)
    return instance


def release(instance: Adopted) -> Adopted:
    """Give an adopted object its own class back, for the user's own trainer."""
    if original := vars(type(instance)).get(_ORIGINAL):
        object.__setattr__(instance, "__class__", original)
    return instance
