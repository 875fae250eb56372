"""No folder stands for two results: where the division of a batch matters, another one is an edit."""

from pathlib import Path

import pytest

import stateful
from harness import STORE, command, config, plan, rows, stop_at, train, train_on, write
from stock import assert_has_weights_of, stateful_config, stock_fit

pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN = stateful_config(
    "stateful.layers", loss="torch.nn.MSELoss", optimizer={"_target_": "torch.optim.SGD", "lr": 0.05}
)


def coupled(how, **loader):
    return stateful_config({"_target_": "stateful.Coupled", "how": how}, loader=loader)


def dependence(chosen):
    division = train(chosen).made_from.spans[-1].division
    return division and (division.micro_batch_size, division.processes)


@pytest.mark.parametrize("how", ["plain", "dropout", "noise"])
@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_randomness_alone_is_no_dependence(how, micro_batch_size):
    assert dependence(coupled(how, micro_batch_size=micro_batch_size)) is None


@pytest.mark.parametrize(
    "how", ["batch norm", "centered", "negatives", "negatives later", "negatives in between", "hardest", "sum"]
)
def test_samples_that_see_each_other_depend_on_the_micro_batch_size(how):
    assert dependence(coupled(how)) == (8, None)


@pytest.mark.parametrize("how", ["all_gather", "torch.distributed", "teacher", "batch_idx", "rank"])
def test_talk_and_changes_of_state_depend_on_the_processes_too(how):
    assert dependence(coupled(how, micro_batch_size=4)) == (4, 1)


def test_a_step_that_holds_an_iterator_depends_on_both():
    assert dependence(stateful_config({"_target_": "stateful.Drifting", "kept": "iterator"})) == (8, 1)


def test_trials_leave_no_trace_in_state_that_cannot_be_found():
    assert_has_weights_of(stock_fit(stateful.Metered()), train(stateful_config("stateful.Metered")))


def test_a_step_that_writes_a_file_is_not_run_again():
    assert dependence(coupled("a file")) == (8, 1)
    assert Path("errors").read_text().split() == ["8"] * 8


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, None),
        ({"loss": {"_target_": "torch.nn.MSELoss", "reduction": "sum"}}, None),
        ({"batch_transforms": "stagewise.Mixup"}, (8, None)),
        ({"loader": {"collate": "stateful.mixing_collate"}}, (8, None)),
        (
            {
                "loader": {"collate": "stateful.padding_collate"},
                "model": {"_target_": "stateful.Pooling", "masks": True},
            },
            None,
        ),
        (
            {
                "loader": {"collate": "stateful.padding_collate"},
                "model": {"_target_": "stateful.Pooling", "masks": False},
            },
            (8, None),
        ),
    ],
    ids=["plain", "sum", "mixup", "mixup in collate", "masked padding", "padding that counts"],
)
def test_a_plain_module_is_judged_with_its_loss_and_its_collate_function(sections, expected):
    assert dependence(config(PLAIN, **sections)) == expected


@pytest.mark.slow
def test_another_micro_batch_size_is_another_result_and_undoing_it_trains_nothing():
    divided, whole = train(coupled("negatives", micro_batch_size=4)), train(coupled("negatives"))
    assert_has_weights_of(stock_fit(stateful.Coupled("negatives"), batch_size=4, accumulate_grad_batches=2), divided)
    assert_has_weights_of(stock_fit(stateful.Coupled("negatives")), whole)
    assert train(coupled("negatives", micro_batch_size=4)).record().attempts == 1


def test_an_independent_result_stands_for_any_division():
    assert train(coupled("dropout", micro_batch_size=4)).path == train(coupled("dropout")).path


@pytest.mark.slow
def test_a_sweep_of_the_micro_batch_size_gives_a_result_for_each():
    chosen = config(coupled("negatives"), sweep={"loader.micro_batch_size": [4, 8]})
    train(chosen)
    for stage, size in zip(plan(chosen).stages, (4, 8), strict=True):
        stock = stock_fit(stateful.Coupled("negatives"), batch_size=size, accumulate_grad_batches=8 // size)
        assert_has_weights_of(stock, STORE.folder(stage.fingerprint))


@pytest.mark.slow
def test_batch_norm_on_more_processes_is_another_result_unless_the_micro_batches_are_the_same():
    two = train_on(2, coupled("batch norm"))
    assert train(coupled("batch norm")).path != two.path
    assert train(coupled("batch norm", micro_batch_size=4)).path == two.path


@pytest.mark.slow
@pytest.mark.parametrize("how", ["all_gather", "teacher"])
def test_one_process_and_two_give_two_results(how):
    chosen = coupled(how, micro_batch_size=4)
    two, one = train_on(2, chosen), train(chosen)
    assert one.path != two.path
    assert_has_weights_of(stock_fit(stateful.Coupled(how), batch_size=4, accumulate_grad_batches=2), one)


@pytest.mark.slow
def test_a_costly_stage_waits_for_a_decision_and_keep_lets_it_go_on():
    folder = stop_at(config(coupled("batch norm"), ask_after_minutes=0), 3)
    smaller = config(coupled("batch norm", micro_batch_size=4), ask_after_minutes=0)
    write(smaller)
    assert "the micro-batch size was 8 and is 4" in " ".join(command("status").split())
    command("keep")
    assert train(smaller).path == folder.path
    assert [(span.from_step, span.division.micro_batch_size) for span in folder.made_from.spans] == [(0, 8), (3, 4)]
    assert len(rows(folder.path)) == 8
    assert train(coupled("batch norm")).path != folder.path


@pytest.mark.slow
def test_a_step_that_returns_none_trains_on_two_processes_as_on_one():
    assert 0 < (stateful.rows().tensors[0][::2, 0] > -0.5).sum() < 8
    folder = train_on(2, stateful_config("stateful.Skipping", loader={"micro_batch_size": 2}))
    assert_has_weights_of(stock_fit(stateful.Skipping(), batch_size=2, accumulate_grad_batches=4), folder)
