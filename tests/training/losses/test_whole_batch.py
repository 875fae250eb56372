"""A contrastive loss on a divided batch, against a hand-written loop over the undivided one."""

import pytest
import torch

import aims
import stagewise
import toys
from harness import config, elsewhere, evaluate, load, plan, result, rows, train, train_on, train_through, uninterrupted
from objective_setups import NOISY, WHOLE
from stagewise.errors import StagewiseError
from stagewise.training.losses.whole_batch import joined


def batches(split):
    data = toys.Points(split, count=48)
    return zip(data.inputs.split(12), data.targets.split(12), strict=True)


def by_hand():
    torch.manual_seed(0)
    module = torch.nn.ModuleDict({"model": aims.TwoTowers(), "loss": aims.Contrastive()})
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for inputs, classes in batches("training"):
        optimizer.zero_grad()
        losses.append(module.loss(module.model(inputs), classes))
        losses[-1].backward()
        optimizer.step()
    return module, [loss.item() for loss in losses]


def assert_trained_as_by_hand(folder):
    module, losses = by_hand()
    torch.testing.assert_close(dict(load(folder.path)["state_dict"]), dict(module.state_dict()), atol=1e-6, rtol=0)
    assert [row["loss"] for row in rows(folder.path)] == pytest.approx(losses, rel=1e-5)
    return module


@pytest.mark.parametrize("micro_batch_size", [None, 1, 4])
def test_the_update_and_the_validation_are_those_of_the_undivided_batch(micro_batch_size):
    settings = config(WHOLE, loader={"micro_batch_size": micro_batch_size})
    folder = train(settings)
    module = assert_trained_as_by_hand(folder)
    assert folder.made_from.spans[-1].division is None
    expected = torch.stack(
        [module.loss(module.model(inputs), classes) for inputs, classes in batches("validation")]
    ).mean()
    assert evaluate(settings)["metrics"]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_it_resumes_exactly_and_batch_norm_counts_each_sample_once():
    folder = train_through(NOISY, "on_train_batch_start 3 crash")
    assert result(folder.path) == uninterrupted(NOISY)
    assert stagewise.load(folder.path).left[1].num_batches_tracked == 4 * 6


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "strategy"), [(2, "ddp"), (3, "zero"), (2, "fsdp")])
def test_it_has_the_same_bits_on_any_process_count(processes, strategy):
    settings = config(NOISY, validation={"every_steps": 2}, callbacks=[])
    with elsewhere("alone"):
        expected = result(train(settings).path)
    assert result(train_on(processes, settings, strategy=strategy).path) == expected


@pytest.mark.slow
def test_pytorchs_own_sum_gives_the_same_update():
    assert_trained_as_by_hand(train_on(2, WHOLE, gradient_sum="fastest"))


def test_what_cannot_be_joined_or_repeated_is_refused():
    with pytest.raises(StagewiseError, match=r"shape \[2, 3\] and \[2, 4\] .* pad"):
        joined([torch.zeros(2, 3), torch.zeros(2, 4)], [2, 2])
    with pytest.raises(StagewiseError, match=r"shape \[5, 2\] .* one row for each"):
        joined([torch.zeros(5, 2), torch.ones(5, 2)], [2, 2])
    with pytest.raises(StagewiseError, match="more than tensors"):
        joined([[{1}, {2}], [{3}, {4}]], [2, 2])
    with pytest.raises(StagewiseError, match="second output differs"):
        train(config(WHOLE, callbacks=["aims.Rescale"]))
    with pytest.raises(StagewiseError, match=r"config.yaml:\d+: loader.whole_batch_loss needs a loss"):
        plan(config(WHOLE, loss=None, loader={"whole_batch_loss": True}))
