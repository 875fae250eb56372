import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import toys
from harness import ACCURACY, OWN, SHARED, config, evaluate, rows, train


def by_hand(split, prefix=""):
    net, points = toys.Net().eval(), toys.Points(split)
    weights = load_file("results/toy/a/model.safetensors")
    net.load_state_dict({key.removeprefix(prefix): value for key, value in weights.items()})
    logits = net(points.inputs)
    return {
        "loss": functional.cross_entropy(logits, points.targets).item(),
        "accuracy": (logits.argmax(1) == points.targets).float().mean().item(),
    }


@pytest.mark.parametrize("split", ["validation", "test"])
@pytest.mark.parametrize("data", ["toys.Points", "toys.Stream", "toys.StatefulStream"])
def test_a_short_last_batch_weighs_as_much_as_it_holds(split, data):
    found = evaluate(config(data=data, metrics=ACCURACY, **{split: {"batch_size": 5}}), split)
    assert found == {"step": 12, "metrics": pytest.approx(by_hand(split))}


def test_a_users_module_logs_its_own_metrics_over_the_whole_split():
    found = evaluate(config(OWN, validation={"batch_size": 5, "limit_batches": 1}))["metrics"]
    assert found == {"val_loss": pytest.approx(by_hand("validation", "net.")["loss"]), "val_samples": 11}


def test_a_data_modules_loader_loses_no_sample_to_drop_last():
    assert evaluate(config(OWN, data="toys.Loaders"))["metrics"]["val_samples"] == 11


def test_a_module_without_the_step_says_so(caplog):
    assert evaluate(config(OWN), "test") == {"step": 12, "metrics": {}, "skipped": "Algorithm has no test_step"}


def test_each_of_several_sets_is_reported():
    sets = {
        "_target_": "stagewise.Combine",
        "datasets": {"near": SHARED["data"], "far": {**SHARED["data"], "shift": 2}},
    }
    found = evaluate(config(data={**SHARED["data"], "splits": {"validation": sets}}))["metrics"]
    assert found["loss/near"] == pytest.approx(by_hand("validation")["loss"])
    assert found["loss"] == pytest.approx((found["loss/near"] + found["loss/far"]) / 2)


@pytest.fixture
def calls(monkeypatch):
    """For each forward pass in eval mode: the batch size, whether in autocast, and whether in inference mode."""
    seen, forward = [], toys.Net.forward

    def spy(self, inputs):
        if not self.training:
            seen.append((len(inputs), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()))
        return forward(self, inputs)

    monkeypatch.setattr(toys.Net, "forward", spy)
    for passes in ("probe.ProbeRecorder.answer", "division_check.DivisionCheck._by_trial"):  # which are no evaluation
        monkeypatch.setattr(f"stagewise.training.checks.{passes}", lambda *_: [])
    return seen


def test_validation_and_test_have_their_own_batch_size_precision_and_mode(calls):
    chosen = config(validation={"batch_size": 6, "precision": "bf16"}, test={"batch_size": 4, "inference_mode": False})
    evaluate(chosen, "validation")
    evaluate(chosen, "test")
    assert calls == [(6, True, True), (5, True, True), (4, False, False), (3, False, False)]


@pytest.mark.parametrize("data", ["toys.Points", "toys.StatefulStream"])
def test_validation_during_training_keeps_to_its_limit_and_precision(calls, data):
    train(config(data=data, validation={"every_steps": 6, "batch_size": 5, "limit_batches": 2, "precision": "bf16"}))
    assert calls == [(5, True, False)] * 4


@pytest.mark.parametrize(
    ("section", "steps"),
    [
        (None, []),
        ({"every_steps": 5}, [5, 10]),
        ({"every_epochs": 2}, [8]),
        ({"every_epochs": 0.5}, [2, 4, 6, 8, 10, 12]),
        ({"limit_batches": 1}, [4, 8, 12]),
    ],
)
def test_validation_comes_at_its_cadence(section, steps):
    folder = train(config(loader={"batch_size": 10}, validation=section))
    assert [row["step"] for row in rows(folder.path) if "val_loss" in row] == steps
