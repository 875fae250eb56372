"""`objective`, against a hand-written loop."""

import json
from pathlib import Path

import pytest
import torch

import aims
import stagewise
import toys
from harness import (
    ACCURACY,
    config,
    elsewhere,
    evaluate,
    load,
    plan,
    result,
    rows,
    run_all,
    train,
    train_on,
    train_through,
    uninterrupted,
)
from stagewise.errors import StagewiseError

NET = {"_target_": "toys.Net", "dropout": 0, "norm": False}
EXACT = config(
    model=NET,
    data={"_target_": "toys.Points", "noise": 0, "count": 32},
    loader={"shuffle": False},
    optimizer={"_target_": "torch.optim.SGD", "lr": 0.1},
    loss=None,
    objective="aims.Calibrated",
    stages=[{"name": "a", "steps": 4}],
)


def by_hand(objective, before_step=lambda step: None):
    torch.manual_seed(0)
    model, data = toys.Net(dropout=0, norm=False), toys.Points(count=32)
    own = list(objective.parameters()) if isinstance(objective, torch.nn.Module) else []
    optimizer, outputs = torch.optim.SGD([*model.parameters(), *own], 0.1), []
    for step, batch in enumerate(zip(data.inputs.split(8), data.targets.split(8), strict=True)):
        before_step(step)
        optimizer.zero_grad()
        outputs.append(objective(model, batch))
        outputs[-1]["loss"].backward()
        optimizer.step()
    return model, outputs


def assert_same_weights(folder, model):
    torch.testing.assert_close(stagewise.load(folder.path).state_dict(), model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_it_trains_and_logs_as_a_hand_written_loop_does(micro_batch_size):
    ramps = {"objective.weight": {0: 0.0, 4: 1.0}}
    settings = config(EXACT, loader={"micro_batch_size": micro_batch_size}, metrics=ACCURACY, ramps=ramps)
    objective = aims.Calibrated()
    model, outputs = by_hand(objective, lambda step: setattr(objective, "weight", step / 4))
    folder = train(settings)
    assert_same_weights(folder, model)
    assert load(folder.path)["state_dict"]["loss.temperature"].item() == pytest.approx(objective.temperature.item())
    for name in ("loss", "gap"):
        assert [row[name] for row in rows(folder.path)] == pytest.approx(
            [one[name].item() for one in outputs], rel=1e-5
        )

    data = toys.Points("validation", count=32)
    expected = objective(model, (data.inputs, data.targets))
    accuracy = (expected.pop("logits").argmax(1) == data.targets).float().mean()
    assert evaluate(settings)["metrics"] == pytest.approx(
        {name: value.item() for name, value in {**expected, "accuracy": accuracy}.items()}, rel=1e-5
    )


def test_a_divided_batch_is_weighted_by_the_count_that_it_returns():
    folder = train(config(EXACT, objective="aims.over_positives", loader={"micro_batch_size": 2}))
    assert_same_weights(folder, by_hand(aims.over_positives)[0])


def test_a_random_objective_resumes_exactly_and_survives_a_cut_into_two_stages():
    settings = config(loss=None, objective="aims.denoise", checkpoint={"every_steps": 2})
    assert result(train_through(settings, "on_train_batch_start 5 crash").path) == uninterrupted(settings)
    whole = load(train(EXACT).path)["state_dict"]
    cut = load(train(config(EXACT, stages=[{"name": "a", "steps": 2}, {"name": "b", "steps": 2}])).path)["state_dict"]
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_it_has_the_same_bits_on_two_processes(strategy):
    settings = config(EXACT, model={**NET, "dropout": 0.2}, loader={"micro_batch_size": 2})
    with elsewhere("alone"):
        expected = stagewise.load(train(settings).path).state_dict()
    found = stagewise.load(train_on(2, settings, strategy=strategy).path).state_dict()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_it_replaces_the_parents_loss_and_may_hold_a_teacher():
    objective = {
        "_target_": "aims.Calibrated",
        "teacher": {"_target_": "stagewise.Trained", "folder": "${result:parent}"},
    }
    stages = [
        {"name": "a", "steps": 2},
        {"name": "b", "steps": 2, "objective": objective},
        {"name": "c", "steps": 2, "loss": "torch.nn.CrossEntropyLoss"},
    ]
    run_all(config(model=NET, stages=stages))
    logged = [json.loads(Path(f"results/toy/{name}/validation.json").read_text())["metrics"].keys() for name in "abc"]
    assert logged == [{"loss"}, {"loss", "gap"}, {"loss"}]
    assert stagewise.load("results/toy/b").state_dict().keys() == stagewise.load("results/toy/a").state_dict().keys()


def test_mistakes_name_their_cause():
    with pytest.raises(StagewiseError, match=r"config.yaml:\d+: objective cannot be combined with loss"):
        plan(config(objective="aims.denoise"))
    with pytest.raises(StagewiseError, match="The objective must return one number .* it returned a dict of 1"):
        train(config(EXACT, objective="aims.without_loss"))
    with pytest.raises(StagewiseError, match='"accuracy" needs the model\'s output'):
        evaluate(config(EXACT, objective="aims.denoise", metrics=ACCURACY))
    with pytest.raises(StagewiseError, match="objective would have no effect: Algorithm is a LightningModule"):
        train(config(EXACT, model={"_target_": "toys.Algorithm", "cfg": {"lr": 0.1}}, optimizer=None))
