"""An ordinary step never waits for the device. PyTorch, or the emulator, warns at each wait."""

from pathlib import Path

import pytest

from gpu_setups import CAUSAL, LOGGING, TAGGER, on_gpus
from harness import config, launch

pytestmark = pytest.mark.gpu

MIXUP = config(
    TAGGER, model="toys.Net", data={"_target_": "toys.Points", "count": 200}, batch_transforms="stagewise.Mixup"
)
TWO_TERMS = config(
    TAGGER, loss=None, losses={"words": {"loss": "torch.nn.CrossEntropyLoss"}, "size": {"loss": "towers.penalty"}}
)
AVERAGED = config(TAGGER, ema={"decay": 0.9}, recovery={}, trainer={"precision": "bf16-mixed", "gradient_clip_val": 1})
WEIGHTS = {"_target_": "torch.linspace", "start": 1, "end": 2, "steps": 11}
CASES = {
    "bf16, clipping, an average and recovery": (1, AVERAGED, {}),
    "mixup": (1, MIXUP, {}),
    "class weights": (1, config(TAGGER, loss={"_target_": "torch.nn.CrossEntropyLoss", "weight": WEIGHTS}), {}),
    "a model that shifts its labels": (1, CAUSAL, {}),
    "a LightningModule": (1, LOGGING, {}),
    "ordered, with two terms": (2, TWO_TERMS, {}),
    "ordered, with BatchNorm and mixup": (2, MIXUP, {}),
    "ordered, a LightningModule": (2, LOGGING, {}),
    "zero": (2, CAUSAL, {"strategy": "zero"}),
    "fsdp": (2, TAGGER, {"strategy": "fsdp"}),
    "fastest": (2, MIXUP, {"deterministic": False}),
    "fastest, a LightningModule": (
        2,
        config(LOGGING, model={"_target_": "on_gpu.Logging", "has_unused": False}),
        {"deterministic": False},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_no_step_waits_unless_a_row_or_a_check_is_due(name):
    gpus, chosen, trainer = CASES[name]
    model = chosen["model"] if isinstance(chosen["model"], dict) else {"_target_": chosen["model"]}
    chosen = config(chosen, model={"_target_": "on_gpu.logging_waits", "model": model}, callbacks=[])
    chosen = config(chosen, stages=[{"name": "a", "steps": 8}], trainer={"log_every_steps": 8})
    assert launch(on_gpus(gpus, chosen, **trainer)).record().state == "done"
    waits = [line.split(" ", 1) for line in Path("waits").read_text().splitlines()]
    assert {place for steps, place in waits if steps in ("5", "6")} == set()  # steps 4 and 8 are checked
    assert any(steps == "8" for steps, _ in waits)
