"""Without any setting, a divided batch gives its loss what a hand-written loop over the undivided one would."""

import pytest
import torch

import aims
import stagewise
from harness import config, elsewhere, evaluate, load, result, stop_at, train, train_on
from stagewise.errors import StagewiseError

WITH_SUM = {"_target_": "aims.WithSum", "_args_": [4, 3]}


def settings(loss, model=None, data=None, **sections):
    base = config(
        model={"_target_": "aims.linear", **(model or {})},
        data={"_target_": "aims.labelled", **(data or {})},
        loader={"batch_size": 12, "micro_batch_size": 2, "shuffle": False},
        loss=f"aims.{loss}",
        callbacks=["toys.Saboteur"],
        optimizer={"_target_": "torch.optim.SGD", "lr": 0.1},
        stages=[{"name": "a", "steps": 4}],
    )
    return config(base, **sections)


def is_whole(folder):
    return load(folder.path)["stagewise"]["whole_batch_loss"]


@pytest.mark.parametrize(
    ("loss", "model", "data"),
    [
        ("dice", {}, {}),
        ("summed", {}, {}),
        ("ranking", {"zeroed": True}, {}),  # so all its first outputs are equal
        ("triplets", {}, {"classes": 9}),  # so no two of the first samples have the same class
        ("by_name", {}, {"named": True}),
        ("triplets", {}, {"run": 8}),  # so the first eight have one class
        ("hardest", {}, {"run": 8}),
        ("cox", {}, {"run": 5}),
    ],
)
def test_a_loss_that_is_no_mean_over_samples_gets_the_whole_batch(loss, model, data):
    torch.manual_seed(0)
    expected, loss_of = aims.linear(**model), getattr(aims, loss)
    optimizer, batches = (
        torch.optim.SGD(expected.parameters(), 0.1),
        torch.utils.data.DataLoader(aims.labelled(**data), 12),
    )
    for inputs, target in batches:
        optimizer.zero_grad()
        loss_of(expected(inputs), target).backward()
        optimizer.step()
    folder = train(settings(loss, model, data))
    torch.testing.assert_close(
        stagewise.read_weights(folder.checkpoint), dict(expected.state_dict()), atol=1e-6, rtol=0
    )
    assert folder.made_from.spans[-1].division is None
    mean = sum(loss_of(expected(inputs), target).item() for inputs, target in batches) / 4
    assert evaluate(settings(loss, model, data))["metrics"]["loss"] == pytest.approx(mean, rel=1e-5)


@pytest.mark.parametrize("loss", ["focal", "of_probabilities", "jittered"])
@pytest.mark.parametrize("sections", [{}, {"batch_transforms": "stagewise.Mixup"}], ids=["plain", "mixup"])
def test_a_mean_over_samples_runs_once_whatever_the_model_does(loss, sections):
    chosen = config(settings(loss, loader={"micro_batch_size": 4}, **sections), model="toys.Net")  # with BatchNorm
    assert not is_whole(train(chosen))


@pytest.mark.parametrize("model", [{}, {"lazy": True}])
def test_the_trial_changes_no_bit(model):
    found, told = (train(settings("jittered", model, loader={"whole_batch_loss": one})) for one in (None, False))
    assert result(found.path) == result(told.path)


def test_false_is_another_result_which_depends_on_the_micro_batch_size():
    whole, divided = train(settings("dice")), train(settings("dice", loader={"whole_batch_loss": False}))
    assert (is_whole(whole), is_whole(divided)) == (True, False)
    assert divided.made_from.spans[-1].division.micro_batch_size == 2


@pytest.mark.parametrize("told", [None, True])
@pytest.mark.parametrize(
    ("loss", "sections", "message"),
    [
        ("matching", {"loader": {"collate": "aims.numbering"}}, "as arange"),
        ("of_two_views", {"batch_transforms": "aims.two_views"}, r"shape \[4, 3\] .* one row for each sample"),
        ("penalized_dice", {"model": WITH_SUM}, "returns a sum"),
    ],
)
def test_what_would_be_joined_wrongly_is_refused_only_if_the_batch_is_divided(loss, sections, message, told):
    chosen = config(config(settings(loss), **sections), loader={"whole_batch_loss": told})
    with pytest.raises(StagewiseError, match=rf"config.yaml:\d+.*{message}.*whole_batch_loss: false"):
        train(chosen)
    assert train(config(chosen, loader={"micro_batch_size": None})).record().state == "done"
    assert train(config(chosen, loader={"whole_batch_loss": False})).record().state == "done"


@pytest.mark.slow
def test_a_loss_that_talks_to_other_processes_is_left_to_do_so():
    folder = train_on(2, settings("gathering"))
    assert not is_whole(folder)
    assert folder.made_from.spans[-1].division.processes == 2
    assert "torch.distributed" in train_on(2, settings("gathering", loader={"whole_batch_loss": True})).record().error


@pytest.mark.slow
def test_an_undivided_stage_goes_on_divided():
    undivided = settings("dice", loader={"micro_batch_size": None})
    with elsewhere("uninterrupted"):
        expected = load(train(undivided).path)["state_dict"]
    stopped = stop_at(undivided, 2)
    assert train_on(2, undivided).path == stopped.path
    torch.testing.assert_close(load(stopped.path)["state_dict"], expected, atol=1e-6, rtol=0)


def test_a_mean_that_takes_a_sum_from_the_model_stays_right():
    chosen = config(settings("penalized"), model=WITH_SUM)
    with elsewhere("undivided"):
        expected = load(train(config(chosen, loader={"micro_batch_size": None})).path)["state_dict"]
    torch.testing.assert_close(load(train(chosen).path)["state_dict"], expected, atol=1e-6, rtol=0)


def test_similarities_from_the_model_are_not_joined():
    chosen = config(settings("diagonal"), model={**WITH_SUM, "_target_": "aims.Similarities"})
    assert train(chosen).made_from.spans[-1].division.micro_batch_size == 2
    with pytest.raises(StagewiseError, match=r"shape \[4, 4\] for 4 samples"):
        train(config(chosen, loader={"whole_batch_loss": True}))


@pytest.mark.slow
def test_a_batch_norm_in_the_loss_counts_each_sample_once_on_two_processes():
    chosen = settings("Decorrelating")
    with elsewhere("alone"):
        expected = result(train(chosen).path)
    folder = train_on(2, chosen)
    assert load(folder.path)["state_dict"]["loss.norm.num_batches_tracked"] == 2 * 4
    assert result(folder.path) == expected
