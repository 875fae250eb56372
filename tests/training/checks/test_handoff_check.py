"""A model that is rebuilt gives the answer that training gave, or its job stops."""

import pytest

import stateful
from harness import config, evaluate, train
from stagewise import StagewiseError
from stock import assert_has_weights_of, error_of, stateful_config, stock_fit

pytestmark = pytest.mark.filterwarnings("ignore")

ITERATOR = stateful_config({"_target_": "stateful.Drifting", "kept": "iterator"})
HALVES = [{"name": "a", "steps": 4}, {"name": "b", "steps": 4}]


def test_a_hand_off_stops_and_its_remedy_works():
    with pytest.raises(StagewiseError, match=r'"b" takes over is not the one that "a" trained.*\.numbers.*handoff'):
        train(config(ITERATOR, stages=HALVES))
    assert train(config(ITERATOR, stages=[HALVES[0], {**HALVES[1], "handoff": "weights"}])).record().state == "done"


def test_a_step_of_a_stage_stops():
    branch = {"name": "b", "parent": "a@4", "steps": 1, "handoff": "weights"}
    with pytest.raises(StagewiseError, match=r"a@4 is not the one that was trained.*\.numbers"):
        train(config(ITERATOR, stages=[{"name": "a", "steps": 8}, branch]))


def test_an_evaluation_stops():
    with pytest.raises(StagewiseError, match="not the one that was trained"):
        evaluate(ITERATOR)


def test_weights_that_the_last_hook_changes_are_the_result():
    chosen, stock = stateful_config("stateful.Shrinking"), stock_fit(stateful.Shrinking())
    assert_has_weights_of(stock, train(chosen))
    assert evaluate(chosen)["metrics"]["error"] == pytest.approx(error_of(stock))


@pytest.mark.slow
def test_a_later_stage_goes_on_from_the_weights_before_the_last_hook():
    assert_has_weights_of(stock_fit(stateful.Shrinking()), train(stateful_config("stateful.Shrinking", stages=HALVES)))


def test_an_evaluation_stops_if_a_hook_has_set_what_its_step_uses_and_nothing_can_save():
    with pytest.raises(StagewiseError, match="epoch.* hook.* ByEpoch.criterion"):
        evaluate(stateful_config({"_target_": "stateful.ByEpoch", "kept": "lambda"}))
