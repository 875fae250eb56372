"""Does once, in the server, what each of its forks would otherwise do at its start or its end."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from stagewise.provenance.packages import imported_packages


def warm_up() -> None:
    """After the libraries are imported."""
    import torchmetrics
    from lightning.fabric.utilities import registry

    imported_packages()  # whose versions are remembered
    for model in _subclasses(BaseModel):
        if model.__module__.startswith(("stagewise.plan.stages", "stagewise.store", "stagewise.provenance")):
            model.model_rebuild()
    entry_points = vars(registry)["entry_points"] = functools.cache(vars(registry)["entry_points"])
    entry_points(group="lightning.pytorch.callbacks_factory")  # for which each trainer searches all packages
    torchmetrics.SumMetric()  # the first one looks up the versions of packages
    finalizers: Any = weakref.finalize
    for finalizer in list(finalizers._registry):  # noqa: SLF001
        finalizer.atexit = False  # most would take PyTorch's operators apart


def _subclasses(kind: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
