from pathlib import Path

import pytest
import torch
from torch.nn import functional

import toys
from harness import SHARED, config, load, rows, train
from stagewise import StagewiseError

PLAIN = config(
    model={"_target_": "toys.Net", "dropout": 0, "norm": False},
    data={"_target_": "toys.Points", "noise": 0},
    loader={"shuffle": False},
    optimizer={"_target_": "torch.optim.SGD", "lr": 0.5, "momentum": 0.9},
)


@pytest.mark.parametrize("micro_batch_size", [8, 2])
@pytest.mark.parametrize("clipping", [None, "norm", "value"])
def test_steps_equal_those_of_a_hand_written_loop(micro_batch_size, clipping):
    trainer = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": clipping} if clipping else {}
    folder = train(config(PLAIN, loader={"micro_batch_size": micro_batch_size}, trainer=trainer))
    torch.manual_seed(0)
    net, points, losses = toys.Net(dropout=0, norm=False), toys.Points(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.5, 0.9)
    for step in range(12):
        batch = slice(step % 5 * 8, step % 5 * 8 + 8)
        optimizer.zero_grad()
        loss = functional.cross_entropy(net(points.inputs[batch]), points.targets[batch])
        loss.backward()
        if clipping:
            getattr(torch.nn.utils, f"clip_grad_{clipping}_")(net.parameters(), 0.05)
        optimizer.step()
        losses.append(loss.item())
    expected = {f"model.{key}": value for key, value in net.state_dict().items()}
    torch.testing.assert_close(dict(load(folder.path)["state_dict"]), expected)
    assert [row["loss"] for row in rows(folder.path)] == pytest.approx(losses, rel=1e-4)


def test_precision_and_matmul_precision_take_effect(monkeypatch):
    seen, forward = set(), toys.Net.forward

    def spy(self, inputs):
        output = forward(self, inputs)
        seen.add((output.dtype, torch.get_float32_matmul_precision()))
        return output

    monkeypatch.setattr(toys.Net, "forward", spy)
    train(config(trainer={"precision": "bf16", "matmul_precision": "high"}))
    assert seen == {(torch.bfloat16, "high")}


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, {"model": {"_target_": "toys.Algorithm", "cfg": {"lr": 0.01}}}])
def test_a_compiled_model_runs_compiled_and_keeps_its_keys(model, monkeypatch):
    forward = toys.Net.forward
    poisoned = lambda self, x: forward(self, x) * (1 if torch.compiler.is_compiling() else float("nan"))  # noqa: E731
    monkeypatch.setattr(toys.Net, "forward", poisoned)
    own = {"loss": None, "optimizer": None} if model else {}
    folder = train(config(trainer={"compile": True}, stages=[{"name": "a", "steps": 2}], **model, **own))
    assert not [key for key in load(folder.path)["state_dict"] if "_orig_mod" in key]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": "toys.Echo", "data": "toys.Epochs"}, r"a batch must be \(inputs, target\)"),
        ({"model": SHARED["data"]}, "Points.*torch.nn.Module"),
        ({"callbacks": ["toys.Net"]}, "Net.*lightning.pytorch.Callback"),
        ({"resources": {"gpus": 8}}, r"asks for 1 GPU\(s\) here, but none.*accelerator: cpu"),
    ],
)
def test_parts_that_do_not_fit_are_named(sections, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(StagewiseError, match=message):
        train(config(**sections))


def test_weights_that_have_become_infinite_are_not_saved():
    with pytest.raises(StagewiseError, match="After step 12, weights are not finite: model.head.bias"):
        train(config(callbacks=["gadgets.Overflow"]))
    assert not list(Path("results").rglob("*.ckpt"))


def test_a_weight_that_is_infinite_from_the_start_may_stay_so():
    assert train(config(PLAIN, model="gadgets.Masked")).record().state == "done"
