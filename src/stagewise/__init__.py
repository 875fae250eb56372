"""Train a PyTorch model in stages. docs/python.md lists the public interface."""

import importlib
from typing import Any

from stagewise.errors import StagewiseError

# Imported on first use, because building the DAG must not import torch.
_LAZY = {
    "Combine": "stagewise.data.several",
    "Mix": "stagewise.data.several",
    "SharedModule": "stagewise.training.shared",
    "Weighted": "stagewise.data.several",
}

__all__ = ["StagewiseError", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
