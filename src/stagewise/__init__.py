"""Train a PyTorch model in stages. docs/python.md lists the public interface."""

import importlib
from typing import Any

from stagewise.errors import StagewiseError

# Imported on first use, because building the DAG must not import torch.
_LAZY = {
    name: f"stagewise.{module}"
    for module, names in {
        "checkpoints.conversion": ["convert"],
        "checkpoints.loading": ["LoadReport", "load_weights", "read_weights"],
        "data.encoders": ["Categories", "Embeddings", "Labels", "OneHot"],
        "data.several": ["Combine", "Mix", "Weighted"],
        "data.tables": ["Table"],
        "evaluation.folders": ["load"],
        "training.ensemble": ["Ensemble"],
        "training.mixup": ["Mixup"],
        "training.monitors": ["Extend", "NoImprovement", "Overfitting", "Plateau"],
        "training.schedules": ["WarmupStableDecay"],
        "training.shared": ["SharedModule"],
    }.items()
    for name in names
}

__all__ = ["StagewiseError", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
