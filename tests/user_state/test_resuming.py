"""State outside the state dict comes back, so that a resume and a hand-off end with a stock Trainer's weights."""

import pytest
import torch
from safetensors.torch import load_file

import stagewise
import stateful
from harness import evaluate, load, train, train_through
from stock import assert_has_weights_of, error_of, stateful_config, stock_fit

pytestmark = pytest.mark.filterwarnings("ignore")

CUTS = ["on_train_batch_start 3 crash", "on_train_batch_start 6 crash"]
HALVES = [{"name": "a", "steps": 4}, {"name": "b", "steps": 4}]


@pytest.mark.parametrize(
    "kept",
    [
        "torch.Generator",
        "random.Random",
        "RandomState",
        "global generator",
        "global counter",
        "class attribute",
        "closure",
    ],
)
def test_generators_globals_class_attributes_and_closures_resume(kept):
    folder = train_through(stateful_config({"_target_": "stateful.Drifting", "kept": kept}), *CUTS)
    assert_has_weights_of(stock_fit(stateful.Drifting(kept)), folder)


def test_a_global_goes_on_in_the_next_stage():
    folder = train(stateful_config({"_target_": "stateful.Drifting", "kept": "global counter"}, stages=HALVES))
    assert_has_weights_of(stock_fit(stateful.Drifting("global counter")), folder)


@pytest.mark.parametrize(
    "kept", ["list at the start", "submodule at the start", "list later", "submodule later", "later, with a hook"]
)
def test_a_copy_of_the_model_that_a_hook_makes_resumes_and_is_evaluated(kept):
    chosen = stateful_config({"_target_": "stateful.Anchored", "kept": kept})
    stock = stock_fit(stateful.Anchored(kept))
    assert_has_weights_of(stock, train_through(chosen, *CUTS))
    assert evaluate(chosen)["metrics"]["error"] == pytest.approx(error_of(stock))


@pytest.mark.parametrize("stages", [[{"name": "a", "steps": 8}], HALVES], ids=["resume", "hand-off"])
def test_a_callback_without_a_state_dict_goes_on(stages):
    folder = train_through(stateful_config("stateful.Net", "stateful.Annealing", stages=stages), *CUTS)
    assert_has_weights_of(stock_fit(stateful.Net(), stateful.Annealing()), folder)


@pytest.mark.slow
@pytest.mark.parametrize("permanent", [True, False])
@pytest.mark.parametrize("stages", [[{"name": "a", "steps": 8}], HALVES], ids=["resume", "hand-off"])
def test_pruning_resumes_validates_and_hands_off(stages, permanent):
    chosen = stateful_config("stateful.Net", {"_target_": "stateful.pruning", "permanent": permanent}, stages=stages)
    stock = stock_fit(stateful.Net(), stateful.pruning(permanent))
    folder = train_through(chosen, *CUTS)
    assert evaluate(chosen)["metrics"]["error"] == pytest.approx(error_of(stock))
    torch.testing.assert_close(load_file(folder.model), dict(stock.state_dict()), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [(False, True), (True, False)], ids=str)
def test_a_stage_may_compile_a_part_that_its_parent_did_not(compiled):
    stages = [{**stage, "model": {"compiles": one}} for stage, one in zip(HALVES, compiled, strict=True)]
    chosen = stateful_config({"_target_": "stateful.Compiling"}, stages=stages)
    train_through(chosen, *CUTS)
    assert evaluate(chosen)["metrics"]["error"] == pytest.approx(error_of(stock_fit(stateful.Net())))


def test_a_model_that_is_loaded_gets_its_globals():
    folder = train(stateful_config({"_target_": "stateful.Drifting", "kept": "global counter"}))
    stateful.reset()
    stagewise.load(folder.path)
    assert stateful.CALLS == 8


def test_only_globals_that_the_model_names_are_saved():
    attributes = load(train(stateful_config("stateful.Net")).path)["stagewise"]["processes"][0]["attributes"]
    assert attributes == {}


def test_a_rollback_to_the_start_takes_the_globals_back_too():
    chosen = stateful_config(
        {"_target_": "stateful.Drifting", "kept": "global counter"},
        data={"_target_": "stateful.spoiled_rows", "splits": {"test": None}},
        recovery={"back_steps": 4, "skip_steps": 2},
        stages=[{"name": "a", "steps": 4}],
    )
    stateful.reset()
    assert train({**chosen, "callbacks": None}).record().rollbacks
    assert stateful.CALLS == 4


@pytest.mark.parametrize("kept", ["scheduler", "second optimizer", "optimizer class", "function"])
def test_state_that_matters_only_at_an_epochs_end_resumes_and_is_evaluated(kept):
    chosen, stock = stateful_config({"_target_": "stateful.ByEpoch", "kept": kept}), stock_fit(stateful.ByEpoch(kept))
    assert_has_weights_of(stock, train_through(chosen, *CUTS))
    expected = stock.step_on(stateful.rows("validation").tensors, "validation").item()
    assert evaluate(chosen)["metrics"]["error"] == pytest.approx(expected)
