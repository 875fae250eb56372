"""Data with generators of its own draws the same with any workers and processes, and through a kill."""

import itertools
import random
import tempfile

import numpy as np
import pytest

import drawing
from drawing import NO_EVALUATION, noted
from harness import OWN, config, elsewhere, result, stop_at, train, train_on
from stagewise.data.seeds import fixed_entropy, is_unseeded

slow = pytest.mark.slow


def drawn_by(name, *, epochs=2, loader=(), model="Witness", **arguments):
    return config(
        OWN,
        model=f"drawing.{model}",
        data={"_target_": f"drawing.{name}", **NO_EVALUATION, **arguments},
        callbacks=["toys.Saboteur"],
        loader={"batch_size": 16, "micro_batch_size": 8, **dict(loader)},
        stages=[{"name": "a", "epochs": epochs}],
    )


def alone(settings, folder="alone"):
    with elsewhere(folder):
        train(settings)
        return noted()


def with_workers(settings, workers):
    return config(settings, loader={"workers": workers})


def distinct(steps):
    return len(set(itertools.chain(*steps)))


@pytest.mark.parametrize("name", ["Draws", "FromGlobal"])
def test_two_workers_give_256_different_draws_in_four_epochs_as_no_workers_do(name):
    settings = drawn_by(name, epochs=4)
    train(with_workers(settings, 2))
    assert distinct(noted()) == 256
    assert noted() == alone(settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Draws", {"kind": "python", "seed": None}),
        ("Draws", {"kind": "legacy", "seed": None}),
        ("Draws", {"kind": "torch"}),
        ("Fresh", {}),
        ("Seeded", {"when": "each epoch"}),
        ("Seeded", {"when": "first needed"}),
        ("seeded_in_worker", {}),
        ("drawn_in_collate", {"streams": False}),
        ("drawn_in_collate", {"streams": True}),
        ("Stream", {"seed": None}),
        ("StreamWithPosition", {}),
        ("StreamFromTorch", {}),
        ("Stream", {"loader": {"stream_shards": 2}}),
        ("StreamFromGlobal", {"loader": {"stream_shards": 2}}),
        ("StreamFromGlobal", {"loader": {"rebuild_every_epochs": 1}}),
        pytest.param("hugging_face", {"streams": False}, marks=slow),
        pytest.param("hugging_face", {"streams": True, "loader": {"stream_shards": 2}}, marks=slow),
    ],
)
def test_neither_workers_nor_a_kill_change_or_repeat_a_draw(name, arguments):
    settings = drawn_by(name, **arguments)
    stop_at(with_workers(settings, 2), 5)
    train(settings)
    assert distinct(noted()) == 128
    assert noted() == alone(settings)


@pytest.mark.parametrize("name", ["FromGlobal", "StreamFromGlobal"])
def test_a_global_that_the_model_draws_from_too(name, monkeypatch):
    def as_in_a_new_process():
        monkeypatch.setattr(drawing, "GLOBAL", np.random.default_rng(0))

    settings = drawn_by(name, model="Noisy", loader={"rebuild_every_epochs": 2}, epochs=3)
    for step, workers in ((3, 2), (9, 0)):
        as_in_a_new_process()
        stop_at(with_workers(settings, workers), step)
    as_in_a_new_process()
    interrupted = result(train(settings).path)
    assert distinct(noted()) == 192
    with elsewhere("alone"):
        as_in_a_new_process()
        assert interrupted == result(train(settings).path)


@pytest.mark.parametrize(("name", "kind"), [("FromGlobal", "python"), ("StreamFromGlobal", "numpy")])
def test_a_global_without_a_seed_gives_the_same_draws_in_each_run(name, kind, monkeypatch):
    runs = []
    for folder in ("one", "other"):
        monkeypatch.setattr(drawing, "GLOBAL", drawing.KINDS[kind](None))
        runs.append(alone(drawn_by(name, epochs=1), folder))
    assert runs[0] == runs[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Draws", {}),
        ("Seeded", {"when": "each epoch"}),
        ("Seeded", {"when": "first needed"}),
        ("seeded_in_worker", {}),
        ("drawn_in_collate", {"streams": True}),
        ("sampled", {"how": "generator"}),
    ],
)
def test_the_users_seed_has_an_effect(name, arguments):
    one, other = (alone(drawn_by(name, epochs=1, seed=seed, **arguments), str(seed)) for seed in (1, 2))
    assert one != other


def test_a_streams_generator_runs_on_as_in_a_plain_loop():
    train(drawn_by("Stream", seed=3))
    assert noted() == np.sort(np.random.default_rng(3).random((8, 16))).tolist()


def test_a_generator_that_is_seeded_from_the_clock_resumes_as_it_would_have_gone_on():
    settings = drawn_by("Stream", kind="clock")
    stop_at(settings, 2)
    before = noted()
    train(settings)
    assert noted()[: len(before)] == before  # with the steps that it ran past its save
    assert distinct(noted()) == 128


@slow
@pytest.mark.parametrize(("name", "arguments"), [("Draws", {"seed": None}), ("drawn_in_collate", {"streams": True})])
def test_two_processes_draw_what_one_does(name, arguments):
    settings = drawn_by(name, **arguments)
    assert train_on(2, settings).record().state == "done"
    assert distinct(noted()) == 128
    assert noted() == alone(settings)


@slow
def test_two_processes_share_a_seed_from_the_clock():
    assert train_on(2, drawn_by("Stream", kind="clock")).record().state == "done"
    assert distinct(noted()) == 128


@pytest.mark.slow
@pytest.mark.parametrize("how", ["generator", "in place", "counting"])
def test_a_sampler_that_keeps_something_between_epochs_resumes_exactly(how):
    settings = drawn_by("sampled", how=how, epochs=3)
    stop_at(settings, 9)
    train(settings)
    epochs = [noted()[start : start + 4] for start in (0, 4, 8)]
    assert [distinct(steps) for steps in epochs] == [64] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert noted() == alone(settings)
    if how == "counting":
        orders = [random.Random(epoch).sample(range(64), 64) for epoch in (1, 2, 3)]
        assert noted() == np.sort(np.reshape(orders, (12, 16))).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Draws", "FromGlobal", "StreamFromGlobal"])
def test_each_validation_gets_the_same_draws_and_none_of_trainings(name):
    settings = config(drawn_by(name), data=f"drawing.{name}", validation={"every_epochs": 1})
    train(with_workers(settings, 2))
    first, second = noted("validated")
    assert first == second
    assert distinct([first, *noted()]) == 64 + 128
    with elsewhere("alone"):
        train(settings)
        assert noted("validated") == [first, first]


@pytest.mark.slow
def test_splits_that_are_made_without_a_seed_differ_and_come_again_at_a_resume():
    settings = config(drawn_by("Precomputed"), data="drawing.Precomputed", validation={"every_epochs": 1})
    stop_at(settings, 5)
    train(settings)
    assert (distinct(noted()), distinct(noted() + noted("validated"))) == (64, 128)


@pytest.mark.parametrize("kind", ["numpy", "legacy", "python"])
def test_a_generator_without_a_seed_is_told_from_one_with_a_seed(kind):
    make = drawing.KINDS[kind]
    assert is_unseeded(make(None))
    assert not any(is_unseeded(make(seed)) for seed in (0, 42, 2**32 - 1))


def test_the_names_of_temporary_files_stay_random():
    names = set()
    for _ in range(2):
        with fixed_entropy(seed=0):
            names.add(next(tempfile._RandomNameSequence()))
    assert len(names) == 2
