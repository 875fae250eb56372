"""Those of Lightning's callbacks that need more than to be called. The zoo goes through all."""

import pytest

from harness import bits, config, load, rows, train
from stagewise import StagewiseError


def stock(name, **arguments):
    return {"_target_": f"lightning.pytorch.callbacks.{name}", **arguments}


@pytest.mark.parametrize(
    ("sections", "remedy"),
    [
        ({"callbacks": [stock("BatchSizeFinder")], "data": "toys.Loaders"}, "loader.micro_batch_size"),
        ({"callbacks": [stock("LearningRateFinder")]}, "sweep"),
        ({"callbacks": [stock("ModelPruning", pruning_fn="l1_unstructured")]}, "use_lottery_ticket_hypothesis: false"),
        ({"callbacks": [stock("SpikeDetection")]}, "recovery.spike"),
        ({"callbacks": [stock("StochasticWeightAveraging", swa_lrs=0.1)], "select": "best"}, "ema"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_with_a_remedy(sections, remedy):
    with pytest.raises(StagewiseError, match=remedy):
        train(config(**sections))


def test_a_throughput_monitor_goes_through_validation_and_changes_no_bit():
    monitor = stock("ThroughputMonitor", batch_size_fn={"_target_": "builtins.len", "_partial_": True})
    watched, plain = (train(config(callbacks=given, validation={"every_steps": 4})).path for given in ([monitor], []))
    assert bits(load(watched)["state_dict"]) == bits(load(plain)["state_dict"])
    assert [row["train/batches"] for row in rows(watched)] == list(range(1, 13))
