"""What Stagewise must know of the `webdataset` library, which seeds its shuffles from the clock by default."""

import random
import sys
from typing import Any

from torch.utils.data import DataLoader


class _GlobalGenerator:
    """What webdataset needs of a generator. Unlike the module `random`, it can be pickled."""

    def randint(self, low: int, high: int) -> int:
        return random.randint(low, high)


def _global_seed() -> int:
    return random.getrandbits(31)


def use_global_generator(dataset: Any) -> None:
    """Let each `shuffle` and resampling that has no seed draw from Python's global generator."""
    library: Any = sys.modules.get("webdataset")
    if not hasattr(library, "DataPipeline"):  # a module of the user's may have that name
        return
    if isinstance(dataset, library.DataPipeline):
        for stage in dataset.pipeline:
            use_global_generator(stage)
    elif isinstance(dataset, DataLoader):
        use_global_generator(dataset.dataset)
    elif isinstance(dataset, library.RandomMix | library.RoundRobin):
        for member in dataset.datasets:
            use_global_generator(member)
    elif isinstance(dataset, library.ResampledShards) and not dataset.deterministic:
        dataset.deterministic, dataset.worker_seed = True, _global_seed
    elif isinstance(dataset, library.filters.FilterFunction) and dataset.f is library.shuffle().f:
        has_seed = len(dataset.args) > 2 or any(dataset.kw.get(name) is not None for name in ("rng", "seed"))
        if not has_seed:
            dataset.kw["rng"] = _GlobalGenerator()
