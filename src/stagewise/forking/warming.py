"""Does once, in the server, what each of its forks would otherwise do at its start or its end."""

import weakref
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from stagewise.provenance.packages import imported_packages


def warm_up() -> None:
    """Fill caches and disable slow exit handlers. Call this after the libraries are imported."""
    import torchmetrics

    from stagewise.patches import of_lightning

    imported_packages()  # caches their versions
    for model in _subclasses(BaseModel):
        if model.__module__.startswith(("stagewise.plan.stages", "stagewise.store", "stagewise.provenance")):
            model.model_rebuild()
    of_lightning.cache_entry_points()
    torchmetrics.SumMetric()  # the first one looks up the versions of packages
    finalizers: Any = weakref.finalize
    for finalizer in list(finalizers._registry):  # noqa: SLF001
        finalizer.atexit = False  # most only deregister PyTorch's operators


def _subclasses(kind: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
