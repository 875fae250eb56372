"""A resume repeats the steps that followed its save, or it stops."""

import json
from pathlib import Path

import pytest
import torch

import stateful
from harness import command, config, rows, stop_at, train, train_on, train_through
from stagewise import StagewiseError
from stock import assert_has_weights_of, stateful_config, stock_fit
from toys import Crash

pytestmark = pytest.mark.filterwarnings("ignore")

ITERATOR = stateful_config({"_target_": "stateful.Drifting", "kept": "iterator"}, checkpoint={"every_steps": 4})


def crash_at(chosen, step):
    Path("trouble").write_text(f"on_train_batch_start {step} crash")
    with pytest.raises(Crash):
        train(chosen)


@pytest.mark.parametrize(
    "interrupt", [lambda: crash_at(ITERATOR, 6), lambda: stop_at(ITERATOR, 4)], ids=["kill", "stop"]
)
def test_a_resume_that_differs_stops_and_names_the_step_and_the_state(interrupt):
    interrupt()
    for _ in range(2):
        with pytest.raises(StagewiseError, match=r"At step 5.* in forward: .*loss.*\.numbers.*stagewise keep a"):
            train(ITERATOR)


def test_keep_lets_it_go_on_marked_as_inexact_and_it_is_not_stopped_again():
    crash_at(ITERATOR, 6)
    with pytest.raises(StagewiseError, match="stagewise keep a"):
        train(ITERATOR)
    assert "marked as inexact" in command("keep", "a")
    assert train_through(ITERATOR, "on_train_batch_start 7 crash").record().state == "done"
    assert "inexact" in command("status")
    assert "At step 5" in json.dumps(json.loads(command("status", "--json")))


def test_state_that_cannot_be_saved_stops_a_resume_that_has_nothing_to_compare_with():
    crash_at(ITERATOR, 4)
    with pytest.raises(StagewiseError, match=r"cannot be compared.*\.numbers"):
        train(ITERATOR)


@pytest.mark.slow
def test_a_resume_without_anything_to_compare_with_is_recorded():
    chosen = stateful_config("stateful.Net")
    assert train_through(chosen, "on_train_batch_start 3 crash").made_from.unchecked_resumes == [3]


def test_the_checks_move_no_iterator():
    chosen = config(ITERATOR, checkpoint={"every_steps": 1, "milestones": [3]})
    assert_has_weights_of(stock_fit(stateful.Drifting("iterator")), train(chosen))


@pytest.mark.slow
def test_the_steps_after_a_stop_leave_no_row_and_no_checkpoint():
    chosen = stateful_config("stateful.Net", "toys.Ledger")
    folder = stop_at(chosen, 3)
    assert Path("trained").read_text().split() == list("12345")
    assert (folder.record().step, rows(folder.path)[-1]["step"]) == (3, 3)
    assert_has_weights_of(stock_fit(stateful.Net()), train(chosen))
    assert folder.made_from.unchecked_resumes == []


def test_slow_steps_do_not_delay_a_stop():
    chosen = stateful_config("stateful.Net", "toys.Ledger")
    Path("trouble").write_text("on_train_batch_start 2 SIGTERM")
    train(chosen, clock=lambda: 60 * len(Path("trained").read_text().split()) if Path("trained").exists() else 0)
    assert Path("trained").read_text().split() == list("123")


def test_a_difference_in_the_update_is_named(monkeypatch):
    chosen = stateful_config("stateful.Net")
    stop_at(chosen, 3)
    monkeypatch.setattr(torch.optim.SGD, "load_state_dict", lambda *_: None)
    with pytest.raises(StagewiseError, match="At step 4.* in update: .*net.0.weight"):
        train(chosen)


@pytest.mark.slow
def test_other_threads_allow_for_rounding_but_no_more():
    stop_at(ITERATOR, 4)
    torch.set_num_threads(2)
    try:
        with pytest.raises(StagewiseError, match="At step 5"):
            train(ITERATOR)
        chosen = stateful_config("stateful.Net")
        stop_at(chosen, 3)
    finally:
        torch.set_num_threads(1)
    assert train(chosen).record().state == "done"


@pytest.mark.slow
def test_several_processes_stop_together():
    chosen = config(ITERATOR, loader={"micro_batch_size": 4}, stages=[{"name": "a", "steps": 30}])
    Path("trouble").write_text("on_train_batch_start 6 bug")
    train_on(2, chosen)
    assert "first difference is in" in train_on(2, chosen).record().error


@pytest.mark.slow
def test_a_longer_stage_does_not_take_over_state_that_was_not_saved():
    train(config(ITERATOR, stages=[{"name": "a", "steps": 3}]))
    assert_has_weights_of(stock_fit(stateful.Drifting("iterator")), train(ITERATOR))


def test_a_stop_iteration_in_a_step_shows_where_it_was_raised():
    chosen = stateful_config("stateful.Exhausted")
    with pytest.raises(RuntimeError, match="raised StopIteration") as raised:
        train(chosen)
    assert isinstance(raised.value.__cause__, StopIteration)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["list", "generator"])
def test_an_iterator_that_matters_only_in_the_next_epoch_stops_it_unless_the_model_restores_it(kind):
    chosen = stateful_config({"_target_": "stateful.Scheduled", "kind": kind}, loader={"batch_size": 4})
    stop_at(chosen, 1)
    with pytest.raises(StagewiseError, match="starts the iterator Scheduled.weights again"):
        train(chosen)
    chosen["model"]["restores"] = True
    folder = train_through(chosen, "on_train_batch_start 1 crash")
    assert_has_weights_of(stock_fit(stateful.Scheduled(kind), batch_size=4), folder)
