"""Each member of a Mix keeps its place, whatever changes around it."""

import json
import os
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import mixing
from harness import STORE, config, elsewhere, plan, result, rows, stop_at, train, train_on, train_through
from mix_setups import NO_SPLITS, member, mix, watched
from stagewise import StagewiseError
from toys import Crash

KINDS = ["Indexed", "Plain", "Seekable"]
NAMES = "abc"
CASES = int(os.environ.get("MIXTURE_CASES", 14))


def drawn_case(seed):
    """A run of three stages, and for each of its steps the batch size and the members that may give a sample."""
    draw = random.Random(seed)
    kinds = draw.choice([["Indexed"] * 3, *(draw.choices(KINDS, k=3) for _ in range(3))])
    members = {name: member(kinds[at], 1000 * (at + 1), draw.choice([12, 24, 36])) for at, name in enumerate(NAMES)}
    shards = draw.choice([None, None, 2, 4, 3])
    sizes = {0: 4, **{draw.randrange(3, 25): draw.choice([4, 8, 12]) for _ in range(draw.randrange(3))}}
    stages, allowed, start = [], [], 0
    for number in range(3):
        present = sorted(draw.sample(NAMES, draw.choice([2, 3])))
        weights = {name: draw.choice([0, 1, 3]) for name in present} | {present[0]: 1 + number}
        steps, ramped = draw.randrange(5, 12), present[-1]
        ramps = dict.fromkeys(f"data.weights.{name}" for name in NAMES)
        values = [weights[ramped]] * steps
        if number == 0 or draw.random() < 0.5:  # the first change comes within the first epoch
            first, last = draw.choice([(0, 4), (4, 0)])
            ramps[f"data.weights.{ramped}"] = {start + 1: first, start + 5: last}
            values = [first + (last - first) * min(4, max(0, step - 1)) / 4 for step in range(steps)]
        data = {
            "datasets": {name: members[name] if name in present else None for name in NAMES},
            "weights": {name: weights.get(name) for name in NAMES},
        }
        stages.append({"name": f"s{number}", "steps": steps, "data": data, "ramps": ramps})
        allowed += [{name for name in present if (value if name == ramped else weights[name])} for value in values]
        start += steps
    per_epoch = draw.choice([None, 50]) if shards is None else None
    loader = {"batch_size": 4, "micro_batch_size": 2, "stream_shards": shards}
    whole = mix(members, dict.fromkeys(NAMES, 1), samples_per_epoch=per_epoch)
    settings = watched(whole, stages, loader=loader, ramps={"loader.batch_size": sizes}, checkpoint={"every_steps": 3})
    batch_sizes = [sizes[max(at for at in sizes if at <= step)] for step in range(start)]
    return settings, batch_sizes, allowed


def assert_no_repeat_and_no_loss(settings, steps):
    """A plain reference: a stream gives its samples in order, and an indexed member none twice before all."""
    members, counts, step = settings["data"]["datasets"], Counter(), 0
    is_quota_order = True  # while an indexed Mix has never changed
    for stage in settings["stages"]:
        present = {name: members[name] for name, spec in stage["data"]["datasets"].items() if spec}
        has_stream = any(spec["_target_"] != "mixing.Indexed" for spec in present.values())
        shards = (settings["loader"]["stream_shards"] if has_stream else None) or 1
        for samples in steps[step : step + stage["steps"]]:
            is_quota_order &= not has_stream and step < 2
            counts.update(samples)
            for spec in present.values():
                for shard in range(shards):
                    own = range(spec["base"] + shard, spec["base"] + spec["size"], shards)
                    found = [counts[number] for number in own]
                    if spec["_target_"] != "mixing.Indexed":
                        assert found == [len(range(at, sum(found), len(own))) for at in range(len(own))], step
                    elif not is_quota_order:
                        assert all(counts[number] <= min(found) + 1 for number in samples if number in own), step
            step += 1


def check_case(seed, process_counts):
    settings, batch_sizes, allowed = drawn_case(seed)
    with elsewhere("undisturbed"):
        expected, steps = result(train(settings).path), mixing.numbers()
    assert list(map(len, steps)) == batch_sizes
    assert all(
        NAMES[number // 1000 - 1] in names for step, names in zip(steps, allowed, strict=True) for number in step
    )
    assert_no_repeat_and_no_loss(settings, steps)

    draw = random.Random(seed)
    for step in [*sorted(draw.sample(range(len(steps)), 2)), None]:
        processes = draw.choice(process_counts)
        action = draw.choice(["SIGTERM", "crash" if processes == 1 else "SIGKILL"])
        Path("trouble").write_text("" if step is None else f"on_train_batch_start {step} {action}")
        disturbed = config(settings, loader={"workers": draw.choice([0, 0, 1, 2])})
        if processes > 1:
            train_on(processes, disturbed)
        else:
            with suppress(Crash):
                train(disturbed)
    assert mixing.numbers() == steps
    assert result(STORE.folder(plan(settings).stages[-1].fingerprint).path) == expected


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, CASES))])
def test_no_sample_is_repeated_or_lost_through_changes_cuts_and_kills(seed):
    check_case(seed, [1] if seed < 2 or seed % 3 else [1, 2])


def two_stages(kind, second, size=200, **sections):
    members = {"a": member(kind, 1000, size), "b": member(kind, 2000, size)}
    stages = [{"name": "one", "steps": 10}, {"name": "two", "steps": 10, **second}]
    return watched(mix(members, {"a": 3, "b": 1}), stages, **sections)


def all_numbers():
    return [number for step in mixing.numbers() for number in step]


@pytest.mark.parametrize("kind", ["Indexed", "Shuffling", "Forgetful"])
def test_other_weights_repeat_none_of_the_parents_samples(kind):
    train_through(two_stages(kind, {"data": {"weights": {"a": 2}}}), "on_train_batch_start 14 SIGTERM")
    assert len(set(all_numbers()[80:])) == 80
    assert set(all_numbers()[:80]).isdisjoint(all_numbers()[80:])


@pytest.mark.parametrize("kind", ["Indexed", "Seekable", "Shuffling"])
@pytest.mark.parametrize("shards", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_dataset_that_was_trained_on_alone_continues_in_a_mix(kind, shards):
    joined = mix({"first": member(kind, 1000, 96), "new": member(kind, 2000)}, {"first": 1, "new": 1})
    stages = [{"name": "one", "steps": 9}, {"name": "two", "steps": 12, "data": joined}]
    train(watched(member(kind, 1000, 96), stages, loader={"stream_shards": shards}))
    counts = Counter(all_numbers())
    assert {counts[number] for number in range(1000, 1096)} == {1, 2}


@pytest.mark.parametrize("kind", ["Indexed", "Plain"])
def test_the_members_of_a_mix_that_a_function_builds_continue_too(kind):
    data = {"_target_": "mixing.made_by_a_function", "kind": kind, "share": 0.5}
    train(watched(data, [{"name": "one", "steps": 10}, {"name": "two", "steps": 10, "data": {"share": 0.25}}]))
    assert len(set(all_numbers())) == 160


def test_a_member_returns_after_a_stage_with_other_data():
    chosen = two_stages("Shuffling", {"data": {**member("Indexed", 5000), "splits": NO_SPLITS}})
    chosen["stages"].append({"name": "three", "steps": 10, "data": {**chosen["data"], "weights": {"a": 1, "b": 1}}})
    train(chosen)
    assert len(set(all_numbers())) == 240


def test_a_stream_continues_without_the_member_that_drew_from_the_generators_before_it():
    train(two_stages("Shuffling", {"data": {"datasets": {"a": None}, "weights": {"a": None}}}))
    assert len(set(all_numbers())) == 160


def test_a_replay_that_ends_elsewhere_stops_the_stage(monkeypatch):
    chosen = two_stages("Plain", {"data": {"weights": {"a": 1}}})
    train({**chosen, "stages": chosen["stages"][:1]})
    monkeypatch.setattr(mixing.Plain, "stride", property(lambda _: 2, lambda *_: None), raising=False)
    with pytest.raises(StagewiseError, match="different samples.* stagewise keep two"):
        train(chosen)


@pytest.mark.slow
def test_a_resume_after_changes_reads_a_bounded_number_of_samples_again():
    chosen = two_stages("Seekable", {"steps": 150, "data": {"weights": {"a": 1}}}, size=2000)
    stop_at(config(chosen, ramps={"data.weights.b": {0: 1, 200: 2}}), 150)
    Path("reads").unlink()
    train(config(chosen, ramps={"data.weights.b": {0: 1, 200: 2}}))
    assert len(Path("reads").read_text().split()) <= (10 + 3) * 8


def test_a_mixture_that_never_changes_keeps_the_order_of_the_release_before():
    """ab600f1 gave these samples."""
    expected = json.loads(Path(__file__).with_name("unchanged_mixtures.json").read_text())
    for kinds, samples in expected.items():
        first, second, shards = kinds.split()
        members = {"a": member(first, 1000, 12), "b": member(second, 2000, 20)}
        data = mix(members, {"a": 3, "b": 1}, samples_per_epoch=28)
        stages = [{"name": "one", "steps": 4}, {"name": "two", "steps": 4}]
        with elsewhere(kinds):
            train(watched(data, stages, loader={"stream_shards": int(shards) or None}))
            assert all_numbers() == samples


def test_the_rows_show_each_members_share_and_passes():
    last = rows(train(two_stages("Indexed", {"data": {"weights": {"a": 1}}}, size=40)).path)[-1]
    given = Counter(number // 1000 for number in all_numbers())
    assert (last["share/a"], last["passes/a"], last["passes/b"]) == (0.5, given[1] / 40, given[2] / 40)
