from pathlib import Path

import pytest

from harness import OWN, SHARED, config, journal, plan, result, rows, scheduler, train, train_through, uninterrupted
from setups import setup
from stagewise import StagewiseError

ECHO = {
    **SHARED,
    "model": "toys.Echo",
    "data": "mishaps.Numbers",
    "loader": {"batch_size": 1, "shuffle": False},
    "loss": None,
}


def skipping(*skips, **length):
    return [{"name": "a", **(length or {"steps": 12}), "skip": [{"at": at, "steps": steps} for at, steps in skips]}]


def trained_steps():
    steps = [int(line) for line in Path("trained").read_text().split()]
    Path("trained").unlink()
    return steps


@pytest.mark.parametrize("data", ["mishaps.Numbers", "mishaps.NumberStream"])
@pytest.mark.parametrize(
    ("skips", "samples"),
    [
        ([(2, 3)], [0, 1, 5, 6, 7, 8]),
        ([(0, 2)], [2, 3, 4, 5, 6, 7]),
        ([(2, 8)], [0, 1, 0, 1, 2, 3]),
        ([(2, 31)], [0, 1, 3, 4, 5, 6]),
        ([(4, 1), (2, 1), (2, 2)], [0, 1, 5, 6, 8, 9]),
    ],
)
def test_a_skip_passes_over_data_and_moves_neither_step_nor_schedule(data, skips, samples):
    chosen = config(ECHO, data=data, scheduler=scheduler("ExponentialLR", gamma=0.5), stages=skipping(*skips, steps=6))
    found = rows(train(chosen).path)
    assert [(row["step"], row["loss"]) for row in found] == list(enumerate(samples, 1))
    assert [row["lr"] for row in found] == [0.01 * 0.5**step for step in range(6)]


def test_hooks_see_only_the_epochs_in_which_a_step_is_trained():
    found = journal(train(config(ECHO, stages=skipping((2, 25), steps=6))).path)
    assert [entry for entry in found if entry[0] != "validation"] == [
        ("epoch start", 0, 0),
        ("batch 0", 0, 1),
        ("batch 1", 0, 2),
        ("epoch end", 0, 2),
        ("epoch start", 2, 2),
        ("batch 7", 2, 3),
        ("batch 8", 2, 4),
        ("batch 9", 2, 5),
        ("epoch end", 2, 5),
        ("epoch start", 3, 5),
        ("batch 0", 3, 6),
    ]


def test_a_stage_of_epochs_is_shorter_by_what_it_skips_and_may_end_in_a_skip():
    assert train(config(ECHO, stages=skipping((2, 3), epochs=2))).record().step == 17
    assert train(config(ECHO, stages=skipping((12, 50), epochs=2))).record().step == 12
    longer = config(ECHO, stages=skipping((12, 50), epochs=8))
    assert result(train(longer).path) == uninterrupted(longer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [
        setup("step schedule"),
        config(OWN, model={"_target_": "toys.Algorithm", "cfg": {"lr": 0.01, "schedule": "epoch"}}),
        config(data="toys.StatefulStream", loader={"workers": 1}),
        config(data="toys.Stream"),
    ],
    ids=["shared", "own", "stateful stream", "replayed stream"],
)
def test_kills_around_skips_change_no_bit(chosen):
    chosen = config(chosen, checkpoint={"every_steps": 1}, stages=skipping((0, 1), (2, 1), (3, 8), (5, 2), steps=8))
    kills = [f"on_train_batch_start {step} SIGTERM" for step in range(7)]
    assert result(train_through(chosen, *kills).path) == uninterrupted(chosen)


@pytest.mark.slow
@pytest.mark.parametrize("sections", [{}, {"select": "best", "validation": {"every_steps": 3}}])
def test_adding_a_skip_keeps_the_work_up_to_its_step(sections):
    chosen = config(callbacks=["toys.Ledger"], checkpoint={"every_steps": 1, "keep_last": 20}, **sections)
    before = train(chosen)
    trained_steps()
    changed = config(chosen, stages=skipping((7, 2)))
    after = train(changed)
    assert trained_steps() == [8, 9, 10, 11, 12]
    assert rows(after.path) != rows(before.path)
    assert result(after.path) == uninterrupted(changed)


def test_a_step_of_a_stage_counts_only_the_skips_before_it():
    def fingerprint(*skips):
        stages = [*skipping(*skips), {"name": "b", "parent": "a@5", "steps": 1}]
        return plan(config(stages=stages)).stages[1].fingerprint

    assert fingerprint() == fingerprint((5, 1)) != fingerprint((4, 1))


@pytest.mark.parametrize(
    ("first", "at", "message"),
    [
        ({"steps": 5}, 2, r"skip\[0\].at is 2, which is before the stage's start at step 5"),
        ({"epochs": 1}, 2, r"skip\[0\].at is 2, which is before the stage's start at step 5"),
        ({"steps": 5}, 17, "is 17, but the stage ends at step 17"),
    ],
)
def test_a_skip_outside_its_stage_is_refused(first, at, message):
    with pytest.raises(StagewiseError, match=message):
        train(config(stages=[{"name": "first", **first}, *skipping((at, 1))]))
