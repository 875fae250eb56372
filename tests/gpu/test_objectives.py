"""Whole-batch losses, DPO and GRPO on a GPU, and under mixed precision."""

import math
import os
from pathlib import Path

import pytest
import torch

from gpu_setups import on_gpus
from harness import config, elsewhere, launch, load, result, rows, train, train_through, uninterrupted
from objective_setups import CHAT, DPO, GRPO, LORA, NOISY, WHOLE

pytestmark = pytest.mark.gpu

PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]


@pytest.mark.parametrize(("precision", "rounding"), zip(PRECISIONS, (1e-5, 2e-2, 3e-3), strict=True))
def test_a_whole_batch_loss_gives_the_update_of_the_undivided_batch_on_the_cpu(precision, rounding):
    with elsewhere("on-cpu"):
        expected = load(train(config(WHOLE, loader={"micro_batch_size": None})).path)["state_dict"]
    settings = config(WHOLE, callbacks=["on_gpu.SmallScale"])
    found = load(train(on_gpus(1, settings, precision=precision)).path)["state_dict"]
    torch.testing.assert_close(found, expected, atol=rounding, rtol=0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_whole_batch_loss_with_dropout_resumes_exactly(precision):
    settings = on_gpus(1, NOISY, precision=precision)
    assert result(train_through(settings, "on_train_batch_start 3 crash").path) == uninterrupted(settings)


@pytest.mark.parametrize("precision", PRECISIONS[1:] if "CUDA_EMULATOR" in os.environ else PRECISIONS)
@pytest.mark.parametrize(("objective", "adapter"), [(DPO, None), (GRPO, LORA)], ids=["DPO", "GRPO"])
def test_post_training_resumes_exactly_after_a_kill(objective, adapter, precision):
    pytest.importorskip("peft")
    settings = config(CHAT, objective=objective, adapter=adapter, checkpoint={"every_steps": 2})
    settings = on_gpus(1, config(settings, loader={"micro_batch_size": 2}), precision=precision)
    Path("trouble").write_text("on_train_batch_end 3 SIGKILL")
    assert launch(settings).record().state == "failed"
    folder = launch(settings)
    assert not folder.made_from.nondeterministic
    assert result(folder.path) == uninterrupted(settings, launch)
    first, *_, last = rows(folder.path)
    if objective is DPO:  # the reference is the model at first, and stays behind
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
        assert last["reward/chosen"] != 0
    else:
        assert first["kl"] == 0 < last["kl"]
