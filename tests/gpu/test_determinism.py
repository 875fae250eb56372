"""What `trainer.deterministic` does on a GPU."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from gpu_setups import TAGGER, on_gpus
from harness import command, config, launch, load, result, rows, train, train_through, uninterrupted
from stagewise import StagewiseError

pytestmark = pytest.mark.gpu

POOLING = config(TAGGER, model="on_gpu.Pooling", callbacks=["on_gpu.Flags"])


@pytest.mark.parametrize(
    ("setting", "flags", "gradient_sum"),
    [
        (None, "True False False", "ordered"),
        (True, "True False False", "ordered"),
        (False, "False False True", "fastest"),
    ],
)
def test_the_setting_chooses_the_kernels_and_the_sum(setting, flags, gradient_sum):
    folder = train(config(TAGGER, callbacks=["on_gpu.Flags"], trainer={"deterministic": setting}))
    assert Path("flags").read_text() == flags
    assert load(folder.path)["stagewise"]["gradient_sum"] == gradient_sum
    assert ("inexact" in command("status")) == (setting is False)


@pytest.mark.parametrize("gpus", [1, 2])
def test_at_an_operation_without_such_a_kernel_the_stage_names_it_and_goes_on(gpus):
    model = {"_target_": "on_gpu.Pooling", "after": 8 // gpus}  # which is the third step
    folder = launch(on_gpus(gpus, config(POOLING, model=model, checkpoint={"every_steps": 1})))
    log = folder.train_log.read_text()
    assert [row["step"] for row in rows(folder.path)] == [1, 2, 3, 4]
    assert "Resuming at step 2" in log
    assert "Error" not in log
    for said in (log, command("status")):
        assert "inexact" in said
        assert "adaptive_avg_pool2d_backward" in said
    assert Path("flags").read_text() == "True True False"


@pytest.mark.parametrize("select", ["last", "best"])
def test_one_in_a_validation_counts_only_if_that_decides_the_result(select):
    chosen = config(TAGGER, model={"_target_": "on_gpu.Guarded", "in_training": False}, validation={"every_steps": 2})
    assert bool(train(config(chosen, select=select)).made_from.nondeterministic) == (select == "best")


def test_with_true_it_stops_there():
    with pytest.raises(
        StagewiseError, match=r"config.yaml:\d+: .*adaptive_avg_pool2d_backward.*remove trainer.deterministic"
    ):
        train(config(POOLING, trainer={"deterministic": True}))


def test_logits_of_three_dimensions_have_a_deterministic_cross_entropy():
    assert train(config(TAGGER, trainer={"deterministic": True})).record().state == "done"
    logits, labels = torch.randn(4, 5, 6), torch.randint(-1, 5, (4, 6))
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode():
            found = functional.cross_entropy(logits.cuda(), labels.cuda(), ignore_index=-1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert found.item() == pytest.approx(functional.cross_entropy(logits, labels, ignore_index=-1).item())


def test_a_recurrent_network_with_dropout_resumes_exactly():
    chosen = config(TAGGER, model="on_gpu.Recurrent", checkpoint={"every_steps": 1})
    assert result(train_through(chosen, "on_train_batch_start 2 crash").path) == uninterrupted(chosen)
