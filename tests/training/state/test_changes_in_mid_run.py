"""An edit to a stage's ramps or length keeps the steps before the first that differs, and gives a fresh run's bits."""

import re
from pathlib import Path

import pytest
import yaml

from editing import status, steps_trained
from harness import config, elsewhere, plan, result, stop_at, train, write
from mix_setups import member, mix, watched

BASE = config(callbacks=["toys.Saboteur", "toys.Ledger"], checkpoint={"every_steps": 2, "keep_last": 9})
ONE = [{"name": "a", "steps": 12}]
SENTENCES = {"model": "shards.Bag", "loss": None, "data": "shards.Sentences"}
NO_WARMUP = {"_target_": "stagewise.WarmupStableDecay", "warmup": 0, "decay": 0.25}
PATIENT = {"_target_": "stagewise.NoImprovement", "patience": 99}


def state(folder):
    return {key: value for key, value in result(folder.path).items() if key != "rows"}


def steps_after_edit(edited):
    """The steps that the edited config trains. Its result must be that of a run from scratch."""
    Path("trained").write_text("")
    found, trained = state(train(edited)), steps_trained()
    with elsewhere("from scratch"):
        assert found == state(train(edited))
    return trained


@pytest.mark.parametrize(
    ("before", "after", "first"),
    [
        ({"optimizer.lr": {0: 0, 100: 0.1}}, {"optimizer.lr": {0: 0, 7: 0.007, 9: 0}}, 9),  # a point on its line
        ({"optimizer.lr": {0: 0, 100: 0.1}}, {"optimizer.lr": {0: 0, 4: 0.004, 9: 0}}, 5),
        ({}, {"optimizer.lr": {7: 0.01, 12: 0}}, 9),
        ({}, {"loader.batch_size": {0: 8, 8: 4}}, 9),
        ({}, {"loader.batch_size": {0: 8, 8: 24}}, 7),  # with which step 8 would have ended its epoch
        ({}, {"data.noise": {7: 0.1, 9: 1.0}}, 9),
        ({"optimizer.lr": {7: 0.01, 12: 0}}, {}, 9),
        ({}, {"optimizer.weight_decay": {7: 0.01, 12: 0}}, 1),  # whose value the config does not give
    ],
)
def test_an_edited_ramp_keeps_the_steps_before_it_differs(before, after, first):
    chosen = config(BASE, data={"_target_": "toys.Points", "noise": 0.1})
    stop_at(config(chosen, ramps=before), 8)
    assert steps_after_edit(config(chosen, ramps=after)) == list(range(first, 13))


@pytest.mark.parametrize("kind", ["Indexed", "Seekable", pytest.param("Shuffling", marks=pytest.mark.slow)])
def test_a_mixture_can_begin_to_shift(kind):
    data = mix({"a": member(kind, 1000, 30), "b": member(kind, 2000, 30)}, {"a": 1, "b": 1}, samples_per_epoch=36)
    stop_at(chosen := watched(data, ONE), 8)
    assert steps_after_edit(config(chosen, ramps={"data.weights.b": {7: 1, 8: 5}})) == [9, 10, 11, 12]


@pytest.mark.parametrize("length", [{"steps": 4}, {"tokens": 90}])
def test_a_point_in_a_later_stage_leaves_the_earlier_one_alone(length):
    chosen = config(BASE, **SENTENCES, stages=[{"name": "a", **length}, {"name": "b", "until_step": 12}])
    stop_at(chosen, 8)
    edited = config(chosen, ramps={"optimizer.lr": {8: 0.01, 12: 0}})
    assert plan(edited).stages[0].fingerprint == plan(chosen).stages[0].fingerprint
    assert steps_after_edit(edited) == [9, 10, 11, 12]
    assert (
        plan(config(chosen, ramps={"optimizer.lr": {2: 0.01, 12: 0}})).stages[0].fingerprint
        != plan(chosen).stages[0].fingerprint
    )


@pytest.mark.parametrize(("every", "first"), [(4, 13), (5, 12)])
def test_a_stage_with_monitors_keeps_its_steps_when_its_cap_is_raised(every, first):
    chosen = config(BASE, monitors=PATIENT, validation={"every_steps": every}, checkpoint={})
    train(chosen)
    longer = config(chosen, stages=[{"name": "a", "steps": 16}])
    assert steps_after_edit(longer) == list(range(first, 17))
    with elsewhere("from scratch"):
        expected = train(longer).metrics.read_text()
    assert train(longer).metrics.read_text() == expected


def test_a_stage_that_a_monitor_has_ended_trains_nothing_under_a_higher_cap():
    chosen = config(BASE, monitors="gadgets.after_five", validation={"every_steps": 3})
    train(chosen)
    assert steps_after_edit(config(chosen, stages=[{"name": "a", "steps": 30}])) == []


def test_the_cap_of_extend_can_be_raised():
    def extending(cap):
        monitor = {"_target_": "stagewise.Extend", "steps": 4, "max_steps": cap, "patience": 99}
        return config(BASE, monitors=monitor, validation={"every_steps": 2}, stages=[{"name": "a", "steps": 4}])

    assert train(extending(8)).record().reached == 8
    assert steps_after_edit(extending(14)) == list(range(9, 15))


@pytest.mark.parametrize(
    ("lengths", "schedule", "first"),
    [
        (({"tokens": 200}, {"tokens": 300}), None, 10),
        (({"tokens": 300}, {"tokens": 200}), None, 9),
        (({"steps": 12}, {"steps": 20}), NO_WARMUP, 9),
        (({"tokens": 200}, {"tokens": 300}), NO_WARMUP, 7),
        (({"steps": 12}, {"steps": 20}), {**NO_WARMUP, "warmup": 0.25}, 1),
    ],
)
def test_another_length_keeps_the_steps_whose_rates_stay_the_same(lengths, schedule, first):
    before, after = (config(BASE, **SENTENCES, scheduler=schedule, stages=[{"name": "a", **one}]) for one in lengths)
    train(before)
    assert steps_after_edit(after)[0] == first


def advice(before, edited):
    stop_at(before, 7)
    write(edited)
    return status()["kept_steps"]


def test_status_gives_the_ramp_that_keeps_the_steps_of_an_edited_rate():
    text = advice(BASE, config(BASE, optimizer={**BASE["optimizer"], "lr": 0.002}))
    assert "start over" in text
    assert steps_after_edit(config(BASE, ramps=yaml.safe_load(text.partition("ramps: ")[2])))[0] == 8


def test_status_gives_the_points_that_keep_the_steps_of_an_edited_ramp():
    before = config(BASE, ramps={"optimizer.lr": {0: 0, 30: 0.1}})
    text = advice(before, config(BASE, ramps={"optimizer.lr": {0: 0, 10: 0}}))
    points = yaml.safe_load(re.search(r"\{.*\}", text)[0])
    assert steps_after_edit(config(BASE, ramps={"optimizer.lr": {**points, 11: 0}}))[0] == 8


def test_status_says_where_to_cut_a_stage_for_any_other_edit():
    assert "until_step: 7" in advice(BASE, config(BASE, loss="torch.nn.MultiMarginLoss"))
    stages = [{"name": "a", "until_step": 7}, {"name": "b", "until_step": 12, "loss": "torch.nn.MultiMarginLoss"}]
    assert steps_after_edit(config(BASE, stages=stages))[0] == 8


def test_status_offers_a_branch_where_a_schedule_reads_the_length():
    before = config(BASE, scheduler=NO_WARMUP)
    assert 'parent: "a@7"' in advice(before, config(before, loss="torch.nn.MultiMarginLoss"))


CYCLE = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.1, "total_steps": 12}
LINE = {"model": "ramping.Tempered", "loss": "torch.nn.MSELoss"}


@pytest.mark.parametrize(
    ("sections", "edit"),
    [
        ({"scheduler": CYCLE}, {"optimizer": {**BASE["optimizer"], "lr": 0.002}}),
        (
            {**LINE, "data": {"_target_": "ramping.Precomputed", "level": 1.0}},
            {"data": {"_target_": "ramping.Precomputed", "level": 2.0}},
        ),
    ],
)
def test_status_advises_no_ramp_that_training_would_refuse(sections, edit):
    before = config(BASE, **sections)
    assert "ramps" not in advice(before, config(before, **edit))


def test_status_says_what_a_finished_stage_keeps_when_it_is_made_longer():
    train(BASE)
    write(config(BASE, stages=[{"name": "a", "steps": 20}]))
    assert status()["kept_steps"] == "keeps its steps up to 12."
