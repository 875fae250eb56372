"""What is evaluated and exported is what was trained."""

import csv
import io
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import gadgets
import habits
import stagewise
from harness import OWN, command, config, evaluate, plan, result, rows, run_job, stop_at, train, uninterrupted
from running import BIN, ENVIRONMENT, make_project, snakemake
from stagewise import StagewiseError

pytestmark = pytest.mark.filterwarnings("ignore:.*PYTHONHASHSEED")

INPUTS, TARGETS = habits.line().tensors
REGRESSION = config(
    OWN, model="habits.Regression", data="habits.line", validation={"every_steps": 12}, callbacks=["toys.Saboteur"]
)
SHARED = config(
    REGRESSION, loss="torch.nn.MSELoss", optimizer={"_target_": "torch.optim.SGD", "lr": 0.3}, loader={"batch_size": 16}
)


@pytest.fixture(autouse=True)
def fresh_globals():
    habits.GLOBALS["scale"] = 1.0
    os.environ.pop("HABITS_SCALE", None)


def as_in_a_new_process(settings):
    """Train, then forget what only the trainer's process would know."""
    train(settings)
    habits.GLOBALS["scale"] = 1.0
    os.environ.pop("HABITS_SCALE", None)
    return settings


def error_of(model):
    return functional.mse_loss(model(INPUTS), TARGETS).item()


def column(text, name="output"):
    return [float(row[name]) for row in csv.DictReader(io.StringIO(text))]


def predictions(settings, split="test"):
    run_job("predict", plan(settings).stages[-1], split)
    return column(Path(f"results/toy/a/predictions-{split}.csv").read_text())


@pytest.mark.parametrize(
    "kept",
    [
        "attribute",
        "helper",
        "hyperparameter",
        "checkpoint hooks",
        "global",
        "start hook",
        "schedule",
        "layer from setup",
    ],
)
def test_every_rule_gets_the_state_that_training_validated(kept):
    chosen = as_in_a_new_process(config(REGRESSION, model={"_target_": "habits.Calibrated", "kept": kept}))
    trained = pytest.approx(rows("results/toy/a")[-1]["error"], rel=1e-3, abs=1e-9)
    for split in ("validation", "test"):
        habits.GLOBALS["scale"] = 1.0
        assert evaluate(chosen, split)["metrics"]["error"] == trained
    assert error_of(stagewise.load("results/toy/a")) == trained
    assert functional.mse_loss(torch.tensor(predictions(chosen))[:, None], TARGETS).item() == trained


def test_a_setup_that_is_the_same_for_every_stage_is_called_once():
    assert evaluate(config(REGRESSION, model="habits.Wrapping"))["metrics"]["error"] < 1e-2


@pytest.mark.slow
def test_batch_hooks_apply_in_evaluation_and_predictions():
    chosen = config(REGRESSION, data="habits.Bytes", loader={"batch_size": 16}, stages=[{"name": "a", "steps": 60}])
    assert evaluate(chosen)["metrics"]["error"] < 1e-8
    assert evaluate(chosen, "test")["metrics"]["error"] < 1e-8
    assert predictions(chosen) == pytest.approx(TARGETS[:, 0].tolist(), abs=1e-4)
    np.save("new.npy", np.array([[255.0], [-85.0]]))
    assert column(command("predict", "results/toy/a", "new.npy")) == pytest.approx([3, -1], abs=1e-4)


@pytest.mark.slow
def test_onnx_has_the_trained_state_and_predict_gives_it_the_batch_hooks():

    model, stages = {"_target_": "habits.Calibrated", "kept": "start hook"}, [{"name": "a", "steps": 300}]
    evaluate(chosen := config(REGRESSION, model=model, data="habits.Bytes", stages=stages, export={"onnx": True}))
    run_job("onnx", plan(chosen).stages[0])
    np.save("new.npy", np.array([[255.0], [-85.0]]))
    assert column(command("predict", "results/toy/a/model.onnx", "new.npy")) == pytest.approx([3, -1], abs=1e-3)


@pytest.mark.parametrize("splits", [None, {"validation": {"_target_": "habits.Prepares", "_args_": []}}])
def test_a_random_split_is_the_same_whether_or_not_prepare_data_draws_numbers(splits):
    chosen = config(REGRESSION, model="habits.Witness", data={"_target_": "habits.Prepares", "splits": splits})
    stop_at(chosen, 2)
    evaluate(chosen)
    trained, during, after = (
        {word for line in Path(name).read_text().splitlines() for word in line.split()[1:]}
        for name in ("seen", "seen in fit", "seen in validate")
    )
    assert (len(trained), len(after), trained & after, during) == (32, 8, set(), after)
    assert result("results/toy/a") == uninterrupted(chosen)


@pytest.mark.slow
@pytest.mark.parametrize("refills", [False, True])
def test_a_body_from_init_that_the_module_does_not_save_is_kept(refills):
    torch.save({"body.weight": torch.ones(4, 1) / 2, "body.bias": torch.zeros(4)}, "body.pt")
    init = {"from": str(Path("body.pt").absolute()), "into": "body"}
    chosen = config(REGRESSION, model={"_target_": "habits.HeadOnly", "refills": refills}, init=init)
    stop_at(chosen, 5)
    assert evaluate(chosen)["metrics"]["error"] == pytest.approx(rows("results/toy/a")[-1]["error"])
    assert result("results/toy/a") == uninterrupted(chosen)
    later = train(config(chosen, stages=[*chosen["stages"], {"name": "b", "steps": 1, "handoff": "weights"}]))
    for weights in (stagewise.load(later.path).state_dict(), stagewise.read_weights("results/toy/a/model.safetensors")):
        assert weights["body.weight"].tolist() == [[0.5]] * 4


def test_a_body_that_is_as_built_stays_out_of_checkpoints_and_must_be_built_the_same():
    chosen = config(REGRESSION, model={"_target_": "habits.HeadOnly", "refills": False})
    assert list(stagewise.read_weights(train(chosen).checkpoint)) == ["line.weight", "line.bias"]
    with pytest.raises(StagewiseError, match="body.weight, body.bias.*same seed"):
        train(config(chosen, stages=[*chosen["stages"], {"name": "b", "steps": 1, "seed": 1}]))


@pytest.mark.parametrize("form", ["dict", "tensors", "a tensor that grows"])
def test_extra_state_goes_wherever_the_weights_do(form, caplog):
    model, data = {"_target_": "habits.SelfScaling", "form": form}, {"_target_": "habits.line", "scale": 50}
    chosen = config(SHARED, model=model, data=data, stages=[{"name": "a", "steps": 60}])
    stop_at(chosen, 5)
    assert evaluate(chosen)["metrics"]["loss"] < 1e-8
    assert predictions(chosen) == pytest.approx(TARGETS[:, 0].tolist(), abs=1e-4)
    for source in ("checkpoint.ckpt", "model.safetensors"):
        report = stagewise.load_weights(fresh := habits.SelfScaling(form), f"results/toy/a/{source}")
        assert (fresh.scale, report.missing, report.unexpected, report.skipped) == (50, [], [], [])
    for later in ({"handoff": "weights"}, {"handoff": "none", "init": "stage:a"}):
        stages = [*chosen["stages"], {"name": "b", "steps": 0, **later}]
        assert evaluate(config(chosen, stages=stages))["metrics"]["loss"] < 1e-8
    assert "left out" not in caplog.text


def test_an_ensembles_members_have_their_attributes():
    stages = [{"name": "a", "steps": 6}]
    chosen = config(SHARED, model="gadgets.Warming", stages=stages, sweep={"seed": [0, 1]}, ensemble=["seed"])
    ensemble = stagewise.load(train(chosen).path)
    assert [member.warmth for member in ensemble.members] == [6, 6]


def test_a_rule_stops_if_the_model_keeps_state_that_no_checkpoint_holds():
    chosen = as_in_a_new_process(config(REGRESSION, model={"_target_": "habits.Calibrated", "kept": "nowhere"}))
    for rebuild in (lambda: evaluate(chosen), lambda: predictions(chosen), lambda: stagewise.load("results/toy/a")):
        with pytest.raises(StagewiseError, match="not the one that was trained.* the output of forward differs by 33"):
            rebuild()
    assert not Path("results/toy/a/validation.json").exists()
    Path("results/toy/a/probe.pt").unlink()
    assert evaluate(chosen)["metrics"]["error"] != pytest.approx(rows("results/toy/a")[-1]["error"], rel=0.1)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"select": "best", "validation": {"every_steps": 5}, "score": {"loss": "max"}},
        {"ema": {"decay": 0.9}},
        {"trainer": {"precision": "bf16-mixed"}},
        {"validation": {"precision": "bf16-true"}},
    ],
    ids=str,
)
def test_a_rule_stops_if_the_code_has_changed_and_only_then(sections, monkeypatch):
    chosen = config(SHARED, model={"_target_": "habits.Noisy", "source": "global"}, **sections)
    evaluate(chosen)
    forward = habits.Noisy.forward
    monkeypatch.setattr(habits.Noisy, "forward", lambda self, inputs: 1.2 * forward(self, inputs))
    with pytest.raises(StagewiseError, match="the output of model differs"):
        evaluate(chosen)


@pytest.mark.parametrize(
    ("source", "sections"),
    [
        ("own", {}),
        ("unseeded", {}),
        ("none", {"trainer": {"precision": "bf16-true"}, "validation": {"precision": "32-true"}}),
        ("none", {"trainer": {"precision": "64-true"}, "validation": {"precision": "bf16-mixed"}}),
        ("none", {"trainer": {"precision": "16-mixed"}, "validation": {"precision": "64-true"}}),
        ("none", {"callbacks": [{"_target_": "lightning.pytorch.callbacks.EMAWeightAveraging", "decay": 0.9}]}),
    ],
    ids=str,
)
def test_randomness_another_precision_and_averages_raise_no_false_alarm(source, sections):
    chosen = config(SHARED, model={"_target_": "habits.Noisy", "source": source}, **sections)
    assert evaluate(chosen)["metrics"]["loss"] < 2
    assert stagewise.load("results/toy/a").line.weight.item() > 1
    assert torch.load("results/toy/a/probe.pt", weights_only=True)["answers"][0]


def test_load_gives_the_users_model_in_eval_mode_and_leaves_the_caller_as_it_was():
    folder = train(config(trainer={"matmul_precision": "high"}))
    torch.set_float32_matmul_precision("highest")
    states = torch.get_rng_state().tolist(), random.getstate(), list(sys.path)
    with pytest.warns(UserWarning, match="start Python with PYTHONHASHSEED=0"):
        model = stagewise.load(folder.path)
    assert (type(model).__name__, model.training) == ("Net", False)
    torch.testing.assert_close(dict(model.state_dict()), stagewise.read_weights(folder.checkpoint))
    assert (torch.get_rng_state().tolist(), random.getstate(), sys.path) == states
    assert torch.get_float32_matmul_precision() == "highest"
    with pytest.raises(StagewiseError, match="Name a finished stage's folder"):
        stagewise.load("results/toy")


@pytest.mark.slow
def test_every_command_runs_under_the_hash_seed_that_training_had(monkeypatch):
    accuracy = {"accuracy": {"_target_": "torchmetrics.Accuracy", "task": "multiclass", "num_classes": 8}}
    sgd = {"_target_": "torch.optim.SGD", "lr": 5}
    make_project(config(model="habits.Naming", data="habits.Animals", metrics=accuracy, optimizer=sgd, callbacks=None))
    monkeypatch.setitem(ENVIRONMENT, "PYTHONHASHSEED", "7")
    snakemake("train_a")
    monkeypatch.delitem(ENVIRONMENT, "PYTHONHASHSEED")
    snakemake()
    for split in ("validation", "test"):
        assert json.loads(Path(f"results/toy/a/{split}.json").read_text())["metrics"]["accuracy"] == 1
    np.save("new.npy", np.eye(8))
    words = [BIN / "stagewise", "predict", "results/toy/a", "new.npy"]
    assert subprocess.run(words, capture_output=True, text=True, check=True).stdout.count("\n") == 9


TABLE = config(
    SHARED,
    model={"_target_": "gadgets.Linear", "in_features": 2, "out_features": 1},
    data={"_target_": "stagewise.Table", "path": "a.csv", "target": "y", "decimal": ","},
    optimizer={"_target_": "torch.optim.SGD", "lr": 1e-9},
    loader={"batch_size": 2},
)


@pytest.mark.parametrize("new", ["b;a\n2;1.200\n", "b,a\n2,1.200\n", "y;B;note;A\n0;2;x;1200,0\n", "a,b\n1200.0,2\n"])
@pytest.mark.parametrize("blocks", [None, {"all": {}}])
def test_a_new_table_is_read_with_trainings_columns_and_numbers(new, blocks):
    Path("a.csv").write_text("a;b;y\n1.100;2,5;1\n1.300;3;2\n")
    Path("new.csv").write_text(new)
    evaluate(config(TABLE, blocks=blocks))
    model = gadgets.Linear(2, 1)
    stagewise.load_weights(model, "results/toy/a")
    found = column(command("predict", "results/toy/a", "new.csv"), "y" if blocks else "output")
    assert found == pytest.approx(model(torch.tensor([1200.0, 2])).tolist())


def test_another_splits_table_and_a_later_stages_are_read_in_trainings_order():
    Path("a.csv").write_text("a;b;y\n1.100;2,5;1\n1.300;3;2\n")
    Path("b.csv").write_text("y;b;a\n1;2,5;1.100\n2;3;1.300\n")
    expected = evaluate(TABLE)["metrics"]
    assert (
        evaluate(config(TABLE, data={**TABLE["data"], "splits": {"validation": {"path": "b.csv"}}}))["metrics"]
        == expected
    )
    later = {"name": "b", "steps": 0, "data": {"path": "b.csv"}}
    assert evaluate(config(TABLE, stages=[*TABLE["stages"], later]))["metrics"] == expected


@pytest.mark.slow
def test_without_its_checkpoint_a_model_loads_only_if_its_weights_give_the_trained_answer():
    for name, model in {
        "plain": "habits.Regression",
        "scaled": {"_target_": "habits.Calibrated", "kept": "attribute"},
    }.items():
        expected = evaluate(config(REGRESSION, model=model))["metrics"]["error"]
        shutil.copytree("results/toy/a", name, ignore=shutil.ignore_patterns("checkpoint*"))
        if name == "plain":
            assert error_of(stagewise.load(name)) == pytest.approx(expected, rel=1e-3, abs=1e-9)
    with pytest.raises(StagewiseError, match="is not the one that was trained"):
        stagewise.load("scaled")
    Path("scaled/probe.pt").unlink()
    with pytest.raises(StagewiseError, match="neither checkpoint.ckpt nor probe.pt"):
        stagewise.load("scaled")
