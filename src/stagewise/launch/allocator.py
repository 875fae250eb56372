"""Keeps glibc's heap from fragmenting in a process that runs many micro-batches on the CPU."""

import os

from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET

_VARIABLE = "GLIBC_TUNABLES"
# glibc caches the small pieces that aligning a tensor leaves over. They then keep freed tensors from being merged.
_WITHOUT_CACHES = {"tcache_count": 0, "mxfast": 0}
_MAPPING_LARGE_BLOCKS = {"mmap_threshold": 4 << 20, "trim_threshold": 64 << 20}
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # PyTorch's, without which mapping each large tensor anew is slow


def variables(settings: Settings) -> dict[str, str]:
    """Return the variables for a stage whose loss may get the whole batch, as those outputs fragment the heap most.

    Other stages go without, because glibc reads them only at startup, and so they rule out a quick fork.
    """
    loader, specs = settings.loader, [settings.loss, *(term.loss for term in settings.losses.values())]
    has_own_loss = any(spec and not spec[TARGET].startswith("torch.nn.") for spec in specs)
    may_be_whole = has_own_loss if loader.whole_batch_loss is None else loader.whole_batch_loss
    is_wanted = may_be_whole and loader.micro_batch_size and not settings.resources.gpus
    tunables = (f"glibc.malloc.{name}={value}" for name, value in (_WITHOUT_CACHES | _MAPPING_LARGE_BLOCKS).items())
    return {_VARIABLE: ":".join(tunables), **_HUGE_PAGES} if is_wanted and _VARIABLE not in os.environ else {}
