"""Ranges, the random draw, and the mistakes in a search that the config can show."""

import itertools
from collections import Counter

import pytest

from harness import config, elsewhere, plan, write
from search_setups import RATES, SCALE, TPE, halving
from stagewise.config.config_writing import config_text
from stagewise.config.load import load_config
from stagewise.config.search import Range, random_draws
from stagewise.errors import ConfigError

TWO = {"optimizer.lr": [0.1, 0.2]}
BASELINE = [{"name": "a", "steps": 1}, {"name": "baseline", "parent": "none", "steps": 1}]
NO_VALIDATION = {"_target_": "searching.line", "splits": {"validation": None}}


def draws(space, count, seed=0):
    return list(itertools.islice(random_draws(space, seed), count))


def test_random_values_are_even_on_their_scale():
    space = {
        "log": Range(low=1e-4, high=1.0, log=True),
        "plain": Range(low=-1, high=1.0),
        "whole": Range(low=1, high=4),
        "list": 4,
    }
    found = draws(space, 4000)
    quarters = [
        Counter(sum(draw["log"] > edge for edge in (1e-3, 1e-2, 1e-1)) for draw in found),
        Counter(sum(draw["plain"] > edge for edge in (-0.5, 0, 0.5)) for draw in found),
        Counter(draw["whole"] - 1 for draw in found),
        Counter(draw["list"] for draw in found),
    ]
    assert all(counts == pytest.approx(dict.fromkeys(range(4), 1000), abs=100) for counts in quarters)
    assert {type(draw["whole"]) for draw in found} == {int}
    assert draws(space, 3) == found[:3] != draws(space, 3, seed=1)


def test_a_search_of_a_whole_grid_draws_each_combination_once():
    found = draws({"a": 3, "b": Range(low=1, high=8, log=True)}, 24)
    assert sorted(tuple(draw.values()) for draw in found) == list(itertools.product(range(3), range(1, 9)))


def test_the_best_variants_config_reads_as_it_was_written(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    texts = {
        "number": "1e-3",
        "word": "no",
        "folder": "data/${name}",
        "null": "null",
        "dollar": "\\${x}",
        "key": "${secret:MY_TOKEN}",
        "größe": "ß\n",
    }
    write(
        halving(
            1,
            vars=texts,
            sweep={"optimizer.lr": RATES},
            search={"trials": 2},
            ramps={"optimizer.momentum": {0: 0.1, 4: 1e-05}},
        )
    )
    variant = load_config().variants[1]
    text = config_text(variant, "toy")
    assert "hunter2" not in text
    with elsewhere("by itself"):
        write(text)
        assert [stage.settings for stage in load_config().stages] == [stage.settings for stage in variant.stages]


def test_a_sweep_can_set_a_ramp_or_one_of_its_points():
    ramps = {"optimizer.lr": {0: 0.1, 4: 0.2}}
    made = plan(halving(ramps=ramps, sweep={"ramps.optimizer.lr.4": [0.3, 0.4]}))
    assert [stage.settings.ramps["optimizer.lr"] for stage in made.stages] == [{0: 0.1, 4: 0.3}, {0: 0.1, 4: 0.4}]
    made = plan(halving(ramps=ramps, sweep={"stages.last.ramps.optimizer.lr": [{1: 0.5}, None]}))
    assert [stage.settings.ramps for stage in made.stages] == [{"optimizer.lr": {1: 0.5}}, {}]


def ranged(axis, trials=2, **search):
    return halving(1, sweep={"optimizer.lr": axis}, search={"trials": trials, **search})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (halving(1, sweep=TWO, data=NO_VALIDATION), "promote chooses by validation, but there is no .*holdout"),
        (halving(3, sweep=TWO), r"promote is 3, but only 2 variant\(s\) reach this stage. Write 2 or fewer"),
        (halving(1, 2, sweep=TWO), "promote is 2, but only 1"),
        (halving(2, sweep={"seed": [0, 1]}), "differ only in a seed count as one"),
        (halving(0, sweep=TWO), "promote should be a whole number from 1"),
        (halving(True, sweep=TWO), "promote should be a whole number from 1"),
        (halving(1, sweep={"stages.last.optimizer.lr": [0.1, 0.2]}), 'promote cannot rank .* "a" is the same in all'),
        (
            halving(None, sweep={"stages.a.optimizer.lr": RATES}, search={"trials": 2}, stages=BASELINE),
            "List the stage",
        ),
        (halving(1, sweep={"holdout.validation": [0.1, 0.2]}), "changes the validation samples"),
        (halving(1), "promote chooses among the variants of a sweep, but there is no sweep"),
        (halving(1, sweep={**TWO, "stages.a.promote": [1, 2]}), "differs between variants"),
        (halving(1, sweep={"optimizer.lr": RATES}), "optimizer.lr is a range, which only a search draws from. Add"),
        (ranged({"low": 0.1, "high": 0.1}), "optimizer.lr is empty: .* Make high larger"),
        (ranged({"low": 0.1}), "high"),
        (ranged({"low": 0, "high": 0.1, "log": True}), "is logarithmic, but starts at 0"),
        (ranged({"low": 0, "high": 1}), "holds only the whole numbers 0 and 1"),
        (ranged({"low": 0.1, "high": float("inf")}), "Write finite numbers"),
        (ranged({**RATES, "logg": True}), 'Did you mean "log"'),
        (ranged([0.1, 0.2], trials=3), "trials is 3, but sweep has only 2 combinations"),
        (ranged(RATES, trials=10**9), "trials has 1,000,000,000 variants, which is beyond the limit"),
        (ranged(RATES, at_once=2), "search has at_once, but no sampler"),
        (halving(search={"trials": 2}, sweep={"seed": [0, 1]}), "search has nothing to draw"),
        (halving(search={"trials": 2}, sweep={"seed": {"low": 0, "high": 9}}), "seed is a range, but every trial runs"),
        (
            halving(search={"trials": 2, "sampler": TPE}, sweep=TWO, data=NO_VALIDATION),
            "sampler learns from validation",
        ),
        (halving(1, sweep={"loss.reduction": ["mean", "sum"]}), 'sweep changes how "loss" is computed .* Set `score`'),
        (halving(1, sweep=TWO, ramps={"optimizer.lr": {0: 0.1}}), "optimizer.lr has no effect, as the ramp .* decides"),
        (halving(tasks={"t": {"shell": "ls ${results:last}"}}), "collects the variants of a sweep"),
        (halving(sweep=TWO, tasks={"t": {"shell": "ls ${results:last} ${optimizer.lr}"}}), "runs once"),
        (
            halving(1, sweep=TWO, data={"_target_": "a.b", "of": "${results:a}"}),
            "data.of depends on the results of all",
        ),
        (halving(1, sweep=TWO, tasks={"best": {"shell": "ls ${results:a}"}}), 'would take the folder "best"'),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_with_its_line_and_a_remedy(settings, message):
    write(config(SCALE, **settings))
    with pytest.raises(ConfigError, match=rf"config.yaml:\d+: .*{message}"):
        load_config()
