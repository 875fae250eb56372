"""Turns off the key-value cache of the Hugging Face models that a trainer runs, as their own Trainer does.

With the cache, documents that are packed into one row attend to each other. `generate` has a setting of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from stagewise.weights.loading.adapter_folders import is_pretrained

_turned_off: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()  # the changed configs, by submodule


def turn_caches_off(model: nn.Module) -> None:
    for part in filter(is_pretrained, model.modules()):
        for config in _configs_within(part.config):
            if getattr(config, "use_cache", None) is True:
                config.use_cache = False
                _turned_off.setdefault(part, []).append(config)


def restore_caches(model: nn.Module) -> None:
    """Give the configs the setting that they were built with."""
    for part in model.modules():
        for config in _turned_off.pop(part, ()):
            config.use_cache = True


@contextmanager
def caches_as_built(model: nn.Module) -> Iterator[None]:
    configs = [config for part in model.modules() for config in _turned_off.get(part, ())]
    for config in configs:
        config.use_cache = True
    try:
        yield
    finally:
        for config in configs:
            config.use_cache = False


def _configs_within(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        yield from _configs_within(getattr(config, name, None))
