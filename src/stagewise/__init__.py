"""Train a PyTorch model in stages. docs/python.md lists the public interface."""

import importlib
from typing import Any

from stagewise.errors import StagewiseError

# Imported on first use, because building the DAG must not import torch.
_LAZY = {
    name: f"stagewise.{module}"
    for module, names in {
        "weights.conversion": ["convert"],
        "weights.loading.loader": ["LoadReport", "load_weights", "read_weights"],
        "data.tabular.encoders": ["Categories", "Embeddings", "Labels", "OneHot"],
        "data.combinators": ["Combine", "Mix", "Weighted"],
        "data.tabular.tables": ["Table"],
        "evaluation.trained_model": ["load"],
        "training.model.ensemble": ["Ensemble"],
        "training.losses.mixup": ["Mixup"],
        "training.control.monitors": ["Extend", "NoImprovement", "Overfitting", "Plateau"],
        "training.optim.schedules": ["WarmupStableDecay"],
        "training.model.shared_module": ["SharedModule"],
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
