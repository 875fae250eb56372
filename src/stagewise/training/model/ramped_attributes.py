"""Sets the attributes of the model, the objective and the batch transforms, and the losses' weights, from ramps."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from stagewise.config.ramps import kind_of, ramps_of
from stagewise.config.schema.settings import Settings
from stagewise.errors import StagewiseError, errors_about
from stagewise.nested import children
from stagewise.plan.stages import Stage
from stagewise.training.model.train_module import train_module
from stagewise.user_state.attribute_paths import Attribute

_KINDS = ("model attribute", "loss weight")
_MAX_HELD = 200


class RampedAttributes:
    """An attribute keeps the value of the last step, so validation, checkpoints and exports have that value."""

    def __init__(self, stage: Stage, module: LightningModule) -> None:
        self.stage = stage
        self.train_module = train_module(module)
        self.ramps = ramps_of(stage.settings.ramps, *_KINDS)  # type: ignore[arg-type]
        self.found: dict[str, Attribute] = {}
        self.as_built: dict[str, Any] = {}  # of the attributes that this stage or its parent ramps
        self.ended: dict[str, Attribute] = {}  # those that only the parent ramps
        self.readers: list[Any] = []  # what else may read the model's attributes
        self.last_set: dict[str, float] = {}

    def _find(self, key: str) -> Attribute:
        section, _, rest = key.partition(".")
        if section == "losses":
            return Attribute((self.train_module.loss.weights,), rest.removesuffix(".weight"))
        if section == "objective":
            return Attribute.find(self.train_module.loss, rest)
        if section == "model":
            return Attribute.find(self.train_module.model, rest)
        transforms = getattr(self.train_module.module, "transforms", [])
        is_numbered = rest.partition(".")[0].isdecimal()
        if len(transforms) > 1 and not is_numbered:
            raise StagewiseError(f"needs the number of a transform, as in batch_transforms.0.{rest}.")
        return Attribute.find(transforms, rest if is_numbered else f"0.{rest}")

    def note_as_built(self, of_parent: Iterable[str], callbacks: Iterable[Any]) -> None:
        """Find the attributes, before anything is loaded into the model. `of_parent` has the keys of its ramps."""
        self.readers = [*callbacks, *filter(None, [self.train_module.loss])]
        for key in self.ramps:
            with errors_about(self.stage.where("ramps", key)):
                attribute = self.found[key] = self._find(key)
                self.as_built[key] = attribute.get()
                if kind_of(key) == "model attribute":
                    attribute.refuse_unread(self.train_module.module.modules(), self.readers)
                if key.startswith("model.") and self.stage.settings.trainer.compile:
                    _refuse_compiled_number(self.as_built[key])
        for key in of_parent:
            if key not in self.ramps and kind_of(key) in _KINDS:
                with suppress(StagewiseError, AttributeError):  # this stage has another model or loss
                    attribute = self._find(key)
                    if isinstance(value := attribute.get(), int | float | Tensor):
                        self.ended[key], self.as_built[key] = attribute, value

    def reset_ended(self) -> None:
        """Give an attribute whose ramp has ended with the parent its value from the config."""
        for key, attribute in self.ended.items():
            attribute.set(self.as_built[key])

    def set_for(self, step: int) -> None:
        for key, attribute in self.found.items():
            if key in self.last_set and attribute.get() != self.last_set[key]:
                raise StagewiseError(
                    f"{self.stage.where('ramps', key)} would overwrite a value that the code sets too. "
                    "Remove the ramp, or that code."
                )
            value = self.ramps[key].like(self.as_built[key], step)
            attribute.set(value)
            if not isinstance(self.as_built[key], Tensor):  # which could be read only by waiting for the GPU
                self.last_set[key] = attribute.get()

    def logged(self, step: int) -> dict[str, float]:
        return {key: ramp.like(self.as_built[key], step) for key, ramp in self.ramps.items()}

    def can_be_ramped(self, key: str) -> bool:
        is_compiled = key.startswith("model.") and self.stage.settings.trainer.compile
        return not is_compiled and self._find(key).is_read(self.train_module.module.modules(), self.readers)

    def unramped_value(self, key: str) -> Any:
        return self.as_built[key] if key in self.as_built else self._find(key).get()


def _refuse_compiled_number(value: Any) -> None:
    if not isinstance(value, Tensor):
        raise StagewiseError(
            "names a Python number, for each value of which trainer.compile would compile the model again. "
            "Keep it in a buffer, with register_buffer."
        )


def held_arguments(settings: Settings, value_of: Any) -> dict[str, float]:
    """Return the numbers in the config that the objects hold, unchanged, in attributes that can be ramped.

    A ramp that is added later, and holds such a value at first, changes none of the steps so far.
    """
    held = {}
    sections = {
        "model": settings.model,
        "objective": settings.objective,
        "data": settings.split("training"),
        "loader.collate": settings.loader.collate,
    }
    sections |= {f"batch_transforms.{number}": spec for number, spec in enumerate(settings.batch_transforms)}
    for key, number in list(_numbers_in(sections))[:_MAX_HELD]:
        with suppress(Exception):  # a property may raise anything
            if type(found := value_of(key)) in (int, float) and found == number:
                held[key] = number
    if len(settings.batch_transforms) == 1:
        held |= {key.replace(".0.", ".", 1): held[key] for key in list(held) if key.startswith("batch_transforms.")}
    return held


def _numbers_in(value: Any, key: str = "") -> Iterator[tuple[str, float]]:
    if type(value) in (int, float):
        yield key, value
    elif isinstance(value, Mapping | list):
        for name, item in children(value):
            yield from _numbers_in(item, f"{key}.{name}" if key else name)
