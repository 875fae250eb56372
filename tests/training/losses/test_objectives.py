"""Each against a loop written by hand."""

import copy

import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import gadgets
import stagewise
import toys
from harness import ACCURACY, bits, config, evaluate, load, rows, scheduler, train, uninterrupted
from stagewise import StagewiseError
from stagewise.training.losses.objectives import loss_term

POINTS = toys.Points()
PLAIN = config(
    model="gadgets.Linear",
    data={"_target_": "toys.Points", "noise": 0},
    loader={"batch_size": 40, "micro_batch_size": 10},
    optimizer={"_target_": "torch.optim.SGD", "lr": 0.1},
    stages=[{"name": "a", "steps": 6}],
)


def by_hand(model_class, optimizers, loss=None, rate=lambda step: 1):
    """The model after each step."""
    torch.manual_seed(0)
    model = model_class()
    own = optimizers(model)
    bases = [(group, group["lr"]) for optimizer in own for group in optimizer.param_groups]
    yield copy.deepcopy(model)
    for step in range(6):
        model.zero_grad()
        output = model(POINTS.inputs)
        (loss(output) if loss else functional.cross_entropy(output, POINTS.targets)).backward()
        for group, base in bases:
            group["lr"] = base * rate(step)
        for optimizer in own:
            optimizer.step()
        yield copy.deepcopy(model)


def sgd(model):
    return [torch.optim.SGD(model.parameters(), 0.1)]


def assert_ends_like(settings, models):
    torch.testing.assert_close(stagewise.read_weights(train(settings).checkpoint), dict([*models][-1].state_dict()))


SEVERAL = config(
    PLAIN,
    model="gadgets.TwoHeads",
    data="gadgets.Labelled",
    loss=None,
    losses={
        "kind": {"loss": "torch.nn.CrossEntropyLoss", "output": "kind", "target": "kind"},
        "size": {
            "loss": "torch.nn.functional.mse_loss",
            "output": "sizes",
            "target": "size",
            "weight": 0.5,
            "each": [0.2, 0.8],
        },
    },
    metrics=ACCURACY,
)


def terms(output, points=POINTS):
    weights = points.inputs[:, 3].abs()
    kind = (functional.cross_entropy(output["kind"], points.targets, reduction="none") * weights).mean()
    first, second = (((size[:, 0] - points.inputs[:, 2]) ** 2 * weights).mean() for size in output["sizes"])
    return {
        "loss": kind + 0.5 * (0.2 * first + 0.8 * second),
        "loss_kind": kind,
        "loss_size": 0.2 * first + 0.8 * second,
    }


def test_named_losses_with_weights_over_outputs_and_samples():
    models = list(by_hand(gadgets.TwoHeads, sgd, lambda output: terms(output)["loss"]))
    assert_ends_like(SEVERAL, models)
    for name, value in terms(models[0](POINTS.inputs)).items():
        assert rows("results/toy/a")[0][name] == pytest.approx(value.item())
    held_out = toys.Points("validation")
    output = models[-1](held_out.inputs)
    expected = {name: value.item() for name, value in terms(output, held_out).items()}
    expected["accuracy"] = metrics.accuracy_score(held_out.targets, output["kind"].argmax(1))
    assert evaluate(SEVERAL)["metrics"] == pytest.approx(expected, rel=1e-5)


def test_a_wrong_part_is_named():
    with pytest.raises(StagewiseError, match='with no "kinds". Did you mean "kind"'):
        train(config(SEVERAL, losses={"a": {"loss": "torch.nn.MSELoss", "output": "kinds"}}))


def test_a_metric_over_the_whole_split_equals_scikit_learns():
    auroc = {"_target_": "torchmetrics.AUROC", "task": "multiclass", "num_classes": 3}
    found = evaluate(config(PLAIN, metrics={"auroc": auroc}, validation={"batch_size": 2}))["metrics"]["auroc"]
    points, model = toys.Points("validation"), [*by_hand(gadgets.Linear, sgd)][-1]
    assert found == pytest.approx(
        metrics.roc_auc_score(points.targets, model(points.inputs).softmax(1).detach(), multi_class="ovr")
    )


def test_mixup_equals_training_on_blended_labels():
    inputs, blend = stagewise.Mixup(1.0)((POINTS.inputs, POINTS.targets))
    mix = torch.eye(40) * blend.share + torch.eye(40)[blend.order] * (1 - blend.share)
    torch.testing.assert_close(inputs, mix @ POINTS.inputs)
    expected = functional.cross_entropy(inputs[:, :3], mix @ functional.one_hot(POINTS.targets).float())
    torch.testing.assert_close(
        loss_term(functional.cross_entropy, inputs[:, :3], blend, None, counts=False).value, expected
    )
    assert rows(train(config(PLAIN, batch_transforms="stagewise.Mixup")).path) != uninterrupted(PLAIN)["rows"]


def test_groups_take_their_own_settings():
    optimizer = {**PLAIN["optimizer"], "weight_decay": 0.3, "groups": [{"keys": "bias", "lr": 0.5, "weight_decay": 0}]}
    groups = lambda model: [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5, "weight_decay": 0}]  # noqa: E731
    assert_ends_like(
        config(PLAIN, optimizer=optimizer),
        by_hand(gadgets.Linear, lambda m: [torch.optim.SGD(groups(m), 0.1, weight_decay=0.3)]),
    )


def test_several_optimizers_each_have_their_scope_and_scheduler():
    halving = scheduler("ExponentialLR", gamma=0.5)
    scopes = {
        "a": {"keys": "bias", "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.2}, "scheduler": halving},
        "b": {"optimizer": PLAIN["optimizer"], "scheduler": halving},
    }
    own = lambda model: [torch.optim.Adam([model.bias], 0.2), torch.optim.SGD([model.weight], 0.1)]  # noqa: E731
    assert_ends_like(
        config(PLAIN, optimizer=None, optimizers=scopes), by_hand(gadgets.Linear, own, rate=lambda step: 0.5**step)
    )


@pytest.mark.parametrize(
    ("keys", "groups", "message"),
    [
        (["bias", "b*"], None, "both take bias"),
        (["bias"], None, "No optimizer takes weight"),
        (["bais", None], None, "matches no key"),
        ([None], [{"keys": "bias", "weight_decy": 0}], 'Did you mean "weight_decay"'),
    ],
)
def test_scopes_and_groups_that_would_do_nothing_are_refused(keys, groups, message):
    scopes = {
        f"o{n}": {"keys": own, "optimizer": {**PLAIN["optimizer"], "groups": groups}} for n, own in enumerate(keys)
    }
    with pytest.raises(StagewiseError, match=message):
        train(config(PLAIN, optimizer=None, optimizers=scopes))


def test_warm_up_multiplies_any_schedule():
    rate = lambda step: min(1, (step + 1) / 4) * 0.5**step  # noqa: E731
    assert_ends_like(
        config(PLAIN, warmup_steps=4, scheduler=scheduler("ExponentialLR", gamma=0.5)),
        by_hand(gadgets.Linear, sgd, rate=rate),
    )
    assert [row["lr"] for row in rows("results/toy/a")] == pytest.approx([0.1 * rate(step) for step in range(6)])


def test_warmup_stable_decay_spans_each_stage():
    spanning = {"_target_": "stagewise.WarmupStableDecay", "warmup": 0.2, "decay": 0.4}
    train(config(PLAIN, scheduler=spanning, stages=[{"name": "a", "steps": 10}, {"name": "b", "epochs": 5}]))
    assert [row["lr"] for row in rows("results/toy/a")] == pytest.approx([0.05, *[0.1] * 6, 0.075, 0.05, 0.025])
    assert [row["lr"] for row in rows("results/toy/b")] == pytest.approx([*[0.1] * 4, 0.05])


def test_validation_and_export_use_the_average_and_training_does_not():
    first, *later = by_hand(gadgets.Linear, sgd)
    average = torch.optim.swa_utils.AveragedModel(first, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    for model in (first, *later):
        average.update_parameters(model)
    chosen, points = config(PLAIN, ema={"decay": 0.7}, validation={"every_steps": 2}), toys.Points("validation")
    assert_ends_like(chosen, [average.module])
    expected = pytest.approx(functional.cross_entropy(average(points.inputs), points.targets).item())
    assert rows("results/toy/a")[-1]["val_loss"] == evaluate(chosen)["metrics"]["loss"] == expected
    assert bits(load("results/toy/a")["state_dict"]) == uninterrupted(PLAIN)["state_dict"]
    assert_ends_like(config(chosen, ema={"decay": 0.7, "use": False}), later)
