"""Train a PyTorch model in stages. docs/reference/python.md lists the public interface."""

import importlib
from typing import Any

from stagewise.errors import StagewiseError

# Imported on first use, because building the DAG must not import torch.
_LAZY = {
    "Categories": "stagewise.data.tabular.encoders",
    "Chat": "stagewise.training.post_training.chat",
    "Combine": "stagewise.data.combinators",
    "DPO": "stagewise.training.post_training.dpo",
    "Embeddings": "stagewise.data.tabular.encoders",
    "Ensemble": "stagewise.training.model.ensemble",
    "Extend": "stagewise.training.control.selection",
    "GRPO": "stagewise.training.post_training.grpo",
    "Labels": "stagewise.data.tabular.encoders",
    "LoadReport": "stagewise.weights.loading.loader",
    "Mix": "stagewise.data.combinators",
    "Mixup": "stagewise.training.losses.mixup",
    "NoImprovement": "stagewise.training.control.selection",
    "OneHot": "stagewise.data.tabular.encoders",
    "Overfitting": "stagewise.training.control.selection",
    "Plateau": "stagewise.training.control.selection",
    "SharedModule": "stagewise.training.model.shared_module",
    "StartingWeights": "stagewise.training.model.starting_weights",
    "Table": "stagewise.data.tabular.tables",
    "Trained": "stagewise.evaluation.trained_model",
    "WarmupStableDecay": "stagewise.training.optim.schedules",
    "Weighted": "stagewise.data.combinators",
    "convert": "stagewise.weights.conversion",
    "load": "stagewise.evaluation.trained_model",
    "load_weights": "stagewise.weights.loading.loader",
    "read_weights": "stagewise.weights.loading.loader",
    "run": "stagewise.debugging.foreground",
}

__all__ = ["StagewiseError", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stagewise' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
