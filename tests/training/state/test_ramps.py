"""Ramps give what a hand-written loop gives, also through stops, cuts and other process counts."""

import functools
from pathlib import Path

import pytest
import torch

import mixing
from harness import bits, config, elsewhere, evaluate, load, result, rows, scheduler, train, train_on, train_through
from mix_setups import NO_SPLITS, member, watched
from ramping import Tempered, points
from stagewise import StagewiseError

RAMPS = {
    "loader.batch_size": {0: 4, 3: 12, 9: 8},
    "losses.absolute.weight": {2: 0, 10: 0.5},
    "model.temperature": {0: 2.0, 8: 1.0},
    "model.offset": {0: 0.0, 4: 1.0},
    "batch_transforms.by": {4: 0.0, 12: 1.0},
    "optimizer.lr": {0: 0, 4: 0.02, 14: 0.01},
    "optimizer.weight_decay": {0: 0.5, 10: 0},
    "optimizer.betas.0": {0: 0.5, 8: 0.9},
}
BASE = config(
    model={"_target_": "ramping.Tempered"},
    data={"_target_": "ramping.points"},
    loader={"shuffle": False, "micro_batch_size": 2},
    loss=None,
    losses={"absolute": {"loss": "torch.nn.L1Loss"}, "squared": {"loss": "torch.nn.MSELoss"}},
    batch_transforms="ramping.shifted",
    scheduler=scheduler("StepLR", step_size=6, gamma=0.5),
    callbacks=["toys.Saboteur", "toys.Ledger"],
    checkpoint={"every_steps": 1},
    ramps=RAMPS,
    stages=[{"name": "a", "steps": 14}],
)


def line(step, first, last, start, end):
    return start + (end - start) * min(1, max(0, (step - first) / (last - first)))


@functools.cache
def by_hand():
    model, (inputs, targets), read = Tempered(), points().tensors, 0
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(14):
        size = 4 if step < 3 else 12 if step < 9 else 8
        read = size if read + size > 50 else read + size
        model.temperature, model.offset = line(step, 0, 8, 2, 1), torch.tensor(line(step, 0, 4, 0.0, 1.0))
        rate = line(step, 0, 4, 0, 0.02) if step < 4 else line(step, 4, 14, 0.02, 0.01)
        optimizer.param_groups[0].update(
            lr=rate * 0.5 ** (step // 6),
            weight_decay=line(step, 0, 10, 0.5, 0),
            betas=(line(step, 0, 8, 0.5, 0.9), 0.999),
        )
        error = model(inputs[read - size : read] + line(step, 4, 12, 0, 1)) - targets[read - size : read]
        optimizer.zero_grad()
        (line(step, 2, 10, 0, 0.5) * error.abs().mean() + error.square().mean()).backward()
        optimizer.step()
    return model


def weights(folder):
    return {key.removeprefix("model."): value for key, value in load(folder.path)["state_dict"].items()}


def test_every_kind_of_ramp_gives_what_a_hand_written_loop_gives_and_shows_as_a_curve():
    folder = train(BASE)
    torch.testing.assert_close(weights(folder), by_hand().state_dict(), atol=1e-6, rtol=1e-5)
    row = rows(folder.path)[6]  # of the step with 6 before it
    assert row["lr"] == pytest.approx(0.018 / 2)
    assert (row["ramp/loader.batch_size"], row["ramp/model.temperature"]) == (12, 1.25)


def test_the_evaluation_has_the_values_of_the_last_step():
    inputs, targets = points().tensors
    error = (by_hand()(inputs) - targets).detach()
    assert evaluate(BASE)["metrics"]["loss"] == pytest.approx(
        float(0.5 * error.abs().mean() + error.square().mean()), 1e-5
    )


@pytest.mark.parametrize("step", [3, 6, *(pytest.param(step, marks=pytest.mark.slow) for step in (1, 9, 10))])
def test_neither_a_stop_nor_a_cut_changes_a_bit(step):
    with elsewhere("whole"):
        expected = result(train(BASE).path)
    with elsewhere("stopped"):
        assert result(train_through(BASE, f"on_train_batch_start {step - 1} SIGTERM").path) == expected
    found = result(train(config(BASE, stages=[{"name": "a", "steps": step}, {"name": "b", "until_step": 14}])).path)
    assert found == {**expected, "rows": expected["rows"][step:]}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_two_processes_give_the_bits_of_one(strategy):
    chosen = config(BASE, model="ramping.Tempered", ramps=RAMPS)
    with elsewhere("alone"):
        expected = bits(weights(train(chosen)))
    Path("trouble").write_text("on_train_batch_start 4 SIGTERM")
    train_on(2, chosen, strategy=strategy)
    assert bits(weights(train_on(2, chosen, strategy=strategy))) == expected


def test_null_ends_a_ramp_and_the_setting_has_its_own_value_again():
    ramps = {key: RAMPS[key] for key in ("optimizer.lr", "losses.absolute.weight")} | {"model.temperature": {0: 4.0}}
    ended = {"name": "b", "steps": 1, "ramps": dict.fromkeys(ramps)}
    chosen = config(BASE, ramps=ramps, scheduler=None, stages=[{"name": "a", "steps": 3}, ended])
    found, model = evaluate(chosen)["metrics"], Tempered()
    model.load_state_dict(weights(train(chosen)))
    error = (model(points().tensors[0]) - points().tensors[1]).detach()
    assert found["loss"] == pytest.approx(float(error.abs().mean() + error.square().mean()), 1e-5)
    assert rows(train(chosen).path)[0]["lr"] == 0.01


def test_the_groups_of_a_lightning_module_keep_the_ratio_of_their_rates():
    ramps = {"optimizer.lr": {0: 0.2, 2: 0.4}, "model.hparams.temperature": {0: 2.0}}
    chosen = config(BASE, model="ramping.Own", losses=None, batch_transforms=None, optimizer=None, scheduler=None)
    found = rows(train(config(chosen, ramps=ramps)).path)
    assert (found[1]["lr/0"], found[1]["lr/1"]) == pytest.approx((0.3, 0.03))


def test_a_skip_takes_the_batch_size_of_its_step():
    stages = [{"name": "a", "steps": 4, "skip": {"at": 1, "steps": 2}}]
    chosen = watched(member("Indexed", 0), stages, loader={"shuffle": False}, ramps={"loader.batch_size": {0: 2, 2: 4}})
    train(chosen)
    assert [step[0] for step in mixing.numbers()] == [0, 6, 8, 12]


def test_a_stage_of_epochs_knows_its_steps_under_a_ramp_of_the_batch_size():
    stages, ramps = [{"name": "a", "epochs": 2}], {"loader.batch_size": {0: 4, 3: 12}}
    spanning = {"_target_": "stagewise.WarmupStableDecay", "warmup": 0, "decay": 1}
    found = rows(train(config(BASE, ramps=ramps, scheduler=spanning, stages=stages)).path)
    assert [row["lr"] for row in found] == pytest.approx([0.01 * left / 10 for left in range(10, 0, -1)])  # 3 + 3 + 4


@pytest.mark.parametrize(
    ("kind", "loader"),
    [
        ("Indexed", {"workers": 2}),
        ("Plain", {"workers": 1}),
        pytest.param("Indexed", {}, marks=pytest.mark.slow),
        pytest.param("Seekable", {"stream_shards": 3}, marks=pytest.mark.slow),
        pytest.param("Plain", {"stream_shards": 2, "workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_each_sample_is_loaded_with_the_attribute_of_its_step(kind, loader):
    stages = [{"name": "a", "steps": 9, "skip": {"at": 2, "steps": 3}}]
    chosen = watched(member(kind, 0, 48), stages, loader=loader, ramps={"data.level": {0: 0.0, 8: 4.0}})
    train_through(chosen, "on_train_batch_start 4 SIGTERM")
    assert [{level for _, level in step} for step in mixing.seen()] == [{step / 2} for step in range(9)]


def test_a_ramp_of_the_data_starts_no_more_workers(monkeypatch):
    started, begin = [], torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__init__
    monkeypatch.setattr(
        "torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__init__",
        lambda *arguments: started.append(begin(*arguments)),
    )
    ramps = {"data.level": {0: 0.0, 12: 1.0}, "loader.batch_size": {0: 8, 5: 4}}
    train(watched(member("Indexed", 0), [{"name": "a", "steps": 12}], loader={"workers": 1}, ramps=ramps))
    assert len(started) == 1


def test_a_replay_repeats_the_values_that_decided_a_streams_place():
    first = {"name": "a", "steps": 5, "ramps": {"data.length": {0: 1, 4: 5}}}
    stages = [first, {"name": "b", "steps": 4, "ramps": {"data.length": {0: 2}}}]
    train_through(
        watched({"_target_": "mixing.Chunks"}, stages, loader={"batch_size": 2}), "on_train_batch_start 6 SIGTERM"
    )
    lengths = [length for length in (1, 2, 3, 4, 5, 2, 2, 2, 2) for _ in range(2)]
    assert [sample for step in mixing.seen() for sample in step] == [
        [sum(lengths[:at]), one] for at, one in enumerate(lengths)
    ]


OWN = {"losses": None, "batch_transforms": None, "optimizer": None, "scheduler": None}
ON_MIXING = {"model": "mixing.Witness", "losses": None, "batch_transforms": None}


@pytest.mark.parametrize(
    ("key", "sections", "facts"),
    [
        ("model.temprature", {}, 'Tempered .* "temperature"'),
        ("model.dropout", {}, "no effect.* built"),
        ("model.drop", {}, r"Dropout.* \.p "),
        ("model.temperature", {"trainer": {"compile": True}}, "compile.* buffer"),
        ("model.temperature", {**OWN, "model": "ramping.Own"}, "hparams.temperature"),
        ("model.hparams.temperature", {**OWN, "model": {"_target_": "ramping.Own", "overwrites": True}}, "overwrite"),
        ("optimizer.momentum", {}, "AdamW .* betas"),
        ("optimizer.betas", {}, "betas.0"),
        ("optimizer.lr", {"scheduler": scheduler("OneCycleLR", max_lr=0.1, total_steps=20)}, "scheduler"),
        (
            "data.level",
            {**ON_MIXING, "data": {"_target_": "ramping.Module", "splits": NO_SPLITS}},
            "no effect.* Module",
        ),
        (
            "data.level",
            {**ON_MIXING, "data": {**member("Indexed", 0, level=1.0), "_target_": "ramping.Windows"}},
            "number of samples",
        ),
    ],
)
def test_a_ramp_that_cannot_take_effect_is_refused_with_its_line(key, sections, facts):
    with pytest.raises(StagewiseError, match=rf"config.yaml:\d+: ramps.{key} .*{facts}"):
        train(config(BASE, **sections, ramps={key: {0: 1.0, 9: 2.0}}))
