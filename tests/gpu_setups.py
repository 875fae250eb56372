"""What the tests on a GPU train."""

import pytest
import torch

from harness import OWN, config

_ON_GPU = {
    "data": "on_gpu.Sentences",
    "loader": {"batch_size": 8, "micro_batch_size": 2},
    "resources": {"gpus": 1},
    "callbacks": ["toys.Saboteur"],
    "stages": [{"name": "a", "steps": 4}],
}
TAGGER = config(model="on_gpu.Tagger", optimizer={"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}, **_ON_GPU)
LOGGING = config(OWN, model="on_gpu.Logging", **_ON_GPU)
CAUSAL = config(TAGGER, model="on_gpu.Causal", loss=None, data={"_target_": "on_gpu.Sentences", "kind": "encodings"})


def on_gpus(count, settings, **trainer):
    if count > torch.cuda.device_count():
        pytest.skip(f"needs {count} GPUs")
    return config(settings, resources={"gpus": count}, trainer=trainer)
