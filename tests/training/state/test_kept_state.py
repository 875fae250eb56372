"""State that ordinary code keeps resumes exactly, or the stage says that it cannot."""

import lightning.pytorch as pl
import pytest
import torch

import habits
import stagewise
import toys
from harness import OWN, config, load, result, rows, stop_at, train, train_through, uninterrupted
from stagewise.user_state.tracker import AttributeTracker

CUTS = ["on_train_batch_start 2 SIGTERM", "on_train_batch_start 6 SIGTERM"]


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    "kind",
    [
        *("deque", "defaultdict", "counter", "dataclass", "objects made anew", "shared list", "hidden module"),
        *("tensor from the start", "large tensor", "large buffer"),
    ],
)
def test_an_attribute_that_is_changed_in_place_resumes_exactly(kind, caplog):
    chosen = config(OWN, model={"_target_": "habits.Remembering", "kind": kind})
    assert result(train_through(chosen, *CUTS).path) == uninterrupted(chosen)
    assert warnings(caplog) == []


def test_an_attribute_that_cannot_be_saved_is_named_although_it_changes_in_place(monkeypatch):
    def unsaved(kind):
        folder = train(config(OWN, model={"_target_": "habits.Remembering", "kind": kind}))
        return load(folder.path)["stagewise"]["unsaved_attributes"]

    assert unsaved("opaque") == ["Remembering.opaque"]
    monkeypatch.setattr("stagewise.user_state.plain_values.MAX_ELEMENTS", 1 << 20)
    assert unsaved("large tensor") == ["Remembering.large"]


@pytest.mark.parametrize(("every", "steps"), [(1, [2, 10]), (3, [3, 12]), (7, [7, 14])])
def test_a_value_that_is_seldom_logged_stands_once_in_the_next_row_through_any_cut(every, steps):
    chosen = config(
        OWN,
        model="habits.Seldom",
        data={"_target_": "habits.Numbers", "count": 64},
        trainer={"log_every_steps": every},
        checkpoint={"every_steps": 1},
        stages=[{"name": "a", "steps": 16}],
    )
    folder = train_through(chosen, *(f"on_train_batch_start {step} crash" for step in (2, 4, 10)))
    found = rows(folder.path)
    assert [(row["step"], row["rare"]) for row in found if "rare" in row] == list(zip(steps, [1, 9], strict=True))
    assert [(row["step"], row["rare_sum"]) for row in found if "rare_sum" in row] == [(8, 1), (16, 9)]
    assert result(folder.path) == uninterrupted(chosen)


SWA = {"swa_lrs": 0.05, "swa_epoch_start": 2, "annealing_epochs": 2}


def averaging(norm, **sections):
    callbacks = ["toys.Saboteur", {"_target_": "lightning.pytorch.callbacks.StochasticWeightAveraging", **SWA}]
    base = config(
        OWN,
        model={"_target_": "habits.Plain", "norm": norm},
        data={"_target_": "toys.Points", "noise": 0},
        loader={"shuffle": False},
        callbacks=callbacks,
        checkpoint={"every_steps": 1},
        stages=[{"name": "a", "epochs": 5}],
    )
    return config(base, **sections)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("norm", [False, True])
def test_stochastic_weight_averaging_ends_with_a_stock_trainers_average_and_resumes(norm, caplog):
    torch.manual_seed(0)
    stock, loader = habits.Plain(norm), torch.utils.data.DataLoader(toys.Points(noise=0), 8)
    callback = pl.callbacks.StochasticWeightAveraging(**SWA)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    pl.Trainer(max_epochs=5, callbacks=[callback], **options).fit(stock, loader)
    if norm:  # Lightning's epoch for the statistics ends with a step on stale gradients, away from the average
        callback.transfer_weights(callback._average_model, stock)
        torch.optim.swa_utils.update_bn(loader, stock.net)
    cuts = [f"on_train_batch_start {step} crash" for step in (3, 5, 7, 15, 24)]
    folder = train_through(averaging(norm), *cuts, "on_train_end 25 crash")
    torch.testing.assert_close(stagewise.read_weights(folder.checkpoint), dict(stock.state_dict()))
    assert result(folder.path) == uninterrupted(averaging(norm))
    assert warnings(caplog) == []


def test_the_shared_module_averages_too_and_the_next_stage_has_its_own_rate():
    shared = {
        "model": "toys.Net",
        "loss": "torch.nn.CrossEntropyLoss",
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1},
    }
    chosen = averaging(
        True, **shared, stages=[{"name": "a", "epochs": 3}, {"name": "b", "steps": 2, "callbacks": None}]
    )
    stop_at(chosen, 8)
    assert result(train(chosen).path) == uninterrupted(chosen)
    assert [row["lr"] for row in rows("results/toy/b")] == [0.1, 0.1]


@pytest.mark.parametrize(
    ("sections", "dropout_is_on"),
    [
        ({"frozen": "body.*"}, True),
        ({"frozen": "body.*", "modes": {"frozen": "eval"}}, False),
        ({"frozen": "body.*", "modes": {"frozen": "train"}}, True),
        ({"model": "habits.in_eval_mode"}, False),
        ({"model": "habits.in_eval_mode", "modes": {"trainable": "train"}}, True),
        ({"model": "habits.in_eval_mode", "modes": {"trainable": "eval"}}, False),
    ],
)
def test_modes_choose_whether_dropout_is_on_and_else_the_code_does(sections, dropout_is_on, caplog, monkeypatch):
    seen, forward = set(), torch.nn.Dropout.forward

    def spy(self, inputs):
        if torch.is_grad_enabled():
            seen.add(self.training)
        return forward(self, inputs)

    monkeypatch.setattr(torch.nn.Dropout, "forward", spy)
    train(config(validation={"every_steps": 3}, **sections))
    assert seen == {dropout_is_on}
    assert not warnings(caplog)


def test_a_data_module_that_keeps_no_state_gives_no_warning(caplog):
    train_through(config(data={"_target_": "toys.Loaders"}), *CUTS)
    assert warnings(caplog) == []


def test_lazy_layers_resume_exactly_and_are_handed_on(caplog):
    chosen = config(model="gadgets.Lazy", stages=[{"name": "a", "steps": 8}, {"name": "b", "steps": 3}])
    assert result(train_through(chosen, *CUTS).path) == uninterrupted(chosen)
    assert warnings(caplog) == []


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_resumes_exactly():
    chosen = config(model="gadgets.TorchScript")
    assert result(train_through(chosen, *CUTS).path) == uninterrupted(chosen)


def test_what_was_saved_on_the_cpu_comes_back_on_the_device_of_the_module():
    def build():
        module = torch.nn.Linear(2, 2)
        module.register_buffer("seen", torch.zeros(1), persistent=False)
        module.last, module.kept_on_cpu = None, torch.zeros(1)
        return module

    trained = build()
    tracker = AttributeTracker.of_model(trained)
    trained.seen, trained.last, trained.kept_on_cpu = torch.ones(2), torch.ones(3), torch.ones(4)
    moved = build().to("meta")
    AttributeTracker.of_model(moved).restore(tracker.changes(), torch.device("meta"), from_cpu=True)
    found = [(len(tensor), tensor.device.type) for tensor in (moved.seen, moved.last, moved.kept_on_cpu)]
    assert found == [(2, "meta"), (3, "meta"), (4, "cpu")]
