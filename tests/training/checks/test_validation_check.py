"""A validation during training leaves training as it was, or the result depends on it."""

import pytest

import stateful
from harness import config, rows, train, train_on, train_through
from stock import assert_has_weights_of, stateful_config, stock_fit

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("kept", ["torch.Generator", "global generator", "global counter", "class attribute"])
def test_what_its_batches_change_of_the_training_state_is_put_back(kept):
    chosen = stateful_config({"_target_": "stateful.Drifting", "kept": kept}, validation={"every_steps": 3})
    folder = train_through(chosen, "on_train_batch_start 5 crash")
    assert_has_weights_of(stock_fit(stateful.Drifting(kept)), folder)
    assert "validation" not in folder.made_from.conditions


def test_validation_does_not_feed_the_observers_of_quantization():
    folder = train_through(
        stateful_config("stateful.Quantized", validation={"every_steps": 2}), "on_train_batch_start 5 crash"
    )
    assert_has_weights_of(stock_fit(stateful.Quantized()), folder)


@pytest.mark.slow
def test_the_result_depends_on_a_validation_that_moves_an_iterator():
    chosen = stateful_config({"_target_": "stateful.Drifting", "kept": "iterator"}, validation={"every_steps": 3})
    assert train(chosen).path != train(config(chosen, validation={"every_steps": 2})).path


@pytest.mark.slow
@pytest.mark.parametrize("steers", [False, True])
def test_what_its_hooks_set_stays_and_counts_only_if_training_reads_it(steers):
    chosen = stateful_config({"_target_": "stateful.Watchful", "steers": steers}, validation={"every_steps": 2})
    folder = train_through(chosen, "on_train_batch_start 5 crash")
    best = [row["best"] for row in rows(folder.path) if "best" in row]
    assert best == sorted(best, reverse=True)
    stock = stateful.Watchful(steers)
    stock.val_dataloader = lambda: stateful.torch.utils.data.DataLoader(stateful.rows("validation"), 8)
    assert_has_weights_of(stock_fit(stock, num_sanity_val_steps=0), folder)
    assert (train(config(chosen, validation={"every_steps": 4})).path != folder.path) == steers


@pytest.mark.slow
def test_a_hook_that_joins_the_processes_counts_each_sample_once():
    chosen = stateful_config("stateful.Gathering", validation={"every_steps": 4}, loader={"micro_batch_size": 4})
    found = [(row["count"], row["share"]) for row in rows(train_on(2, chosen).path) if "count" in row]
    assert found == [(16, 16)] * 2


def test_what_its_batches_collect_for_an_epochs_hook_stays():
    stock = stateful.ByEpoch("history")
    stock.val_dataloader = lambda: stateful.torch.utils.data.DataLoader(stateful.rows("validation"), 8)
    folder = train(stateful_config({"_target_": "stateful.ByEpoch", "kept": "history"}, validation={"every_epochs": 1}))
    assert_has_weights_of(stock_fit(stock, num_sanity_val_steps=0), folder)
    assert "validation" in folder.made_from.conditions
