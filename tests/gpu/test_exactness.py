import os
from pathlib import Path

import pytest
import torch

from harness import config, launch, result, train_through, uninterrupted
from setups import SETUPS, setup
from tower_setups import TOWERS, assert_same, kill_after

pytestmark = pytest.mark.gpu

# The emulator has the CPU's kernels, which the other suites try in every combination.
IS_EMULATED = "CUDA_EMULATOR" in os.environ
HARDWARE = [(1, "ddp"), (2, "ddp"), (2, "zero"), (2, "fsdp")]
REAL_KILLS = [(precision, *hardware) for precision in ("bf16-mixed", "16-mixed") for hardware in HARDWARE]
REAL_KILLS = [REAL_KILLS[0], REAL_KILLS[-1]] if IS_EMULATED else REAL_KILLS


@pytest.mark.parametrize("name", SETUPS)
def test_kills_change_no_bit(name):
    chosen = setup(name, resources={"gpus": 1})
    kills = [f"on_train_batch_start {step} crash" for step in ((4, 7) if IS_EMULATED else range(1, 12))]
    assert result(train_through(chosen, *kills).path) == uninterrupted(chosen)


@pytest.mark.parametrize(("precision", "gpus", "strategy"), REAL_KILLS)
def test_a_real_kill_with_workers_changes_no_bit(precision, gpus, strategy):
    if gpus > max(torch.cuda.device_count(), 1):
        pytest.skip("needs two GPUs")
    trainer = {"precision": precision, "strategy": strategy}
    chosen = setup("step schedule", resources={"gpus": gpus}, trainer=trainer, loader={"workers": 2})
    Path("trouble").write_text("on_train_batch_end 7 SIGKILL")
    assert launch(chosen).record().state == "failed"
    found = result(launch(chosen).path)
    assert found == uninterrupted(chosen, launch)


def on_gpus(name, gpus, **trainer):
    if gpus > torch.cuda.device_count():
        pytest.skip(f"needs {gpus} GPUs")
    return config(TOWERS[name], resources={"gpus": gpus}, trainer=trainer)


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.parametrize(
    "hardware",
    [
        [(2, "fsdp"), (1, "ddp"), (2, "zero")],
        pytest.param([(2, "ddp"), (2, "fsdp"), (2, "fsdp")], marks=pytest.mark.skipif(IS_EMULATED, reason="for time")),
        [(4, "fsdp"), (3, "zero"), (4, "ddp")],
        [(6, "fsdp"), (3, "ddp"), (6, "zero")],
    ],
    ids=str,
)
def test_counts_strategies_and_cuts_change_no_bit(name, hardware):
    attempts = [on_gpus(name, gpus, strategy=strategy) for gpus, strategy in hardware]
    for cut, chosen in zip((2, 4), attempts, strict=False):
        kill_after(cut)
        assert launch(chosen).record().state == "failed"
    assert_same(result(launch(attempts[-1]).path), uninterrupted(on_gpus(name, 1), launch))


def test_the_fastest_sum_gives_other_bits_on_three_gpus():
    name = "masked, clipped and averaged"
    found = result(launch(on_gpus(name, 3, gradient_sum="fastest")).path)
    assert found["state_dict"] != uninterrupted(on_gpus(name, 1), launch)["state_dict"]


@pytest.mark.parametrize("name", TOWERS)
def test_recomputing_changes_no_bit(name):
    blocks = "net.blocks.*" if name == "a LightningModule" else "blocks.*"
    found = result(train_through(on_gpus(name, 1, recompute=blocks)).path)
    assert_same(found, uninterrupted(on_gpus(name, 1)))
