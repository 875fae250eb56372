from pathlib import Path

import pytest
import torch

from harness import launch, result, train_through, uninterrupted
from setups import SETUPS, setup

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", SETUPS)
def test_a_kill_after_every_step_changes_no_bit(name):
    chosen = setup(name, resources={"gpus": 1}, trainer={"deterministic": True})
    kills = [f"on_train_batch_start {step} crash" for step in range(1, 12)]
    assert result(train_through(chosen, *kills).path) == uninterrupted(chosen)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(("gpus", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "zero")])
def test_a_real_kill_with_workers_changes_no_bit(precision, gpus, strategy):
    if gpus > max(torch.cuda.device_count(), 1):
        pytest.skip("needs two GPUs")
    trainer = {"deterministic": True, "precision": precision, "strategy": strategy}
    chosen = setup("step schedule", resources={"gpus": gpus}, trainer=trainer, loader={"workers": 2})
    Path("trouble").write_text("on_train_batch_end 7 SIGKILL")
    assert launch(chosen).record().state == "failed"
    found = result(launch(chosen).path)
    assert found == uninterrupted(chosen, launch)
