"""The checks, on models that change as they run."""

import pytest

import quirks
from harness import rows, train, train_on, train_through
from stagewise.user_state import snapshot
from stock import assert_has_weights_of, error_of, stateful_config, stock_fit

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("in_place", "is_large"), [(True, False), (False, False), (False, True)])
def test_an_extra_pass_leaves_the_weights_that_a_forward_pass_changes(in_place, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(snapshot, "_MAX_COPIED_WEIGHTS", 0)
    chosen = stateful_config({"_target_": "quirks.Projected", "in_place": in_place})
    assert_has_weights_of(stock_fit(quirks.Projected(in_place)), train_through(chosen, "on_train_batch_start 5 crash"))


def test_a_change_in_only_the_first_micro_batch_is_a_dependence():
    folder = train(stateful_config("quirks.ScaledByFirstBatch", loader={"micro_batch_size": 4}))
    assert folder.made_from.spans[-1].division.processes == 1


@pytest.mark.slow
def test_processes_that_have_divided_one_validation_can_each_take_the_whole_next_one():
    chosen = stateful_config("quirks.KeepsLateErrors", validation={"every_steps": 4}, loader={"micro_batch_size": 4})
    found = [row["error"] for row in rows(train_on(2, chosen).path) if "error" in row]
    assert found == pytest.approx([error_of(stock_fit(quirks.KeepsLateErrors(), steps=steps)) for steps in (4, 8)])
