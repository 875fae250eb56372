"""A stage's length in tokens. A step of shards.Sentences has 8 samples of 1 to 5 tokens."""

import itertools
from pathlib import Path

import pytest

from harness import OWN, config, elsewhere, result, rows, run_all, train, train_on, train_through
from stagewise import StagewiseError

SPANNING = {"_target_": "stagewise.WarmupStableDecay", "warmup": 0.25, "decay": 0.5}
BASE = config(
    model="shards.Bag",
    loss=None,
    data="shards.Sentences",
    loader={"shuffle": False, "micro_batch_size": 2},
    scheduler=SPANNING,
    stages=[{"name": "a", "steps": 2}, {"name": "b", "tokens": 160}],
)
IN_STEP = [sum(index % 5 + 1 for index in range(8 * step, 8 * step + 8)) for step in range(2, 20)]
AFTER_STEP = list(itertools.accumulate(IN_STEP))


@pytest.mark.parametrize(("tokens", "steps"), [(AFTER_STEP[3], 4), (AFTER_STEP[3] + 1, 5), (1, 1)])
def test_it_ends_with_the_step_in_which_its_own_tokens_reach_the_number(tokens, steps):
    folder = train(config(BASE, stages=[BASE["stages"][0], {"name": "b", "tokens": tokens}]))
    assert folder.record().step == 2 + steps


def test_the_schedule_goes_by_tokens():
    pairs = [(before, after) for before, after in itertools.pairwise([0, *AFTER_STEP]) if before < 160]
    expected = [0.01 * min(1, after / 40) * min(1, (160 - before) / 80) for before, after in pairs]
    assert [row["lr"] for row in rows(train(BASE).path)] == pytest.approx(expected)


def test_stops_change_no_bit_also_at_the_last_step():
    chosen = config(BASE, validation={"every_steps": 4}, select="best")
    with elsewhere("uninterrupted"):
        expected = result(train(chosen).path)
    troubles = ["on_train_batch_start 4 SIGTERM", "on_train_end 9 crash"]
    assert result(train_through(chosen, *troubles).path) == expected


@pytest.mark.slow
def test_two_processes_give_the_bits_of_one():
    with elsewhere("alone"):
        expected = result(train(BASE).path)
    Path("trouble").write_text("on_train_batch_start 4 SIGTERM")
    train_on(2, BASE)
    assert result(train(BASE).path) == expected


def test_data_without_tokens_is_refused_with_the_line():
    with pytest.raises(StagewiseError, match=r"config.yaml:\d+: stages\[0\].tokens .*input_ids"):
        train(config(stages=[{"name": "a", "tokens": 100}]))


def test_a_modules_schedule_cannot_ask_for_the_number_of_steps():
    model = {"_target_": "toys.Algorithm", "cfg": {"lr": 0.01, "schedule": "one-cycle"}}
    with pytest.raises(StagewiseError, match="number of steps.* tokens"):
        train(config(OWN, model=model, stages=[{"name": "a", "tokens": 100}]))


def test_debug_mode_shortens_it():
    assert "validate_b" in run_all(config(BASE, debug=True))
