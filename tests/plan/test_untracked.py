from pathlib import Path

import pytest

from harness import SHARED, command, config, elsewhere, journal, plan, result, run_all, stop_at, train, uninterrupted
from stagewise.errors import ConfigError

TWO = [{"name": "a", "steps": 7}, {"name": "b", "steps": 5}]
LISTED = {"untracked": ["data.cache"]}


def cached(cache, **sections):
    return config(data={"_target_": "habits.CachedPoints", "cache": cache}, **{"stages": TWO, **sections})


def test_another_value_runs_no_job_and_reaches_the_object():
    assert "train_b" in run_all(cached("here", **LISTED))
    assert run_all(cached("there", **LISTED)) == []
    assert run_all(cached("there", stages=[*TWO, {"name": "c", "steps": 1}], **LISTED))[0] == "train_c"
    assert Path("there").exists()
    assert plan(cached("here")).stages[0].fingerprint != plan(cached("there")).stages[0].fingerprint


@pytest.mark.parametrize("cache", ["here", "there"])
def test_adding_a_key_runs_no_job_and_nor_does_undoing_that(cache):
    run_all(cached("here"))
    assert run_all(cached(cache, **LISTED)) == []
    assert run_all(cached(cache, untracked=["data.cache", "optimizer.lr"])) == []
    assert "train again" not in command("status")
    assert run_all(cached("here")) == []


def test_a_key_that_is_added_in_the_middle_of_a_stage_keeps_its_work_through_further_changes(caplog):
    expected = uninterrupted(cached("here"))
    stop_at(cached("here"), 3)
    stop_at(cached("there", **LISTED), 9)
    assert result(train(cached("elsewhere", **LISTED)).path) == expected
    assert "Resuming at step 3" in caplog.text
    assert "Resuming at step 9" in caplog.text


def test_a_longer_stage_goes_on_from_one_that_counted_the_key(caplog):
    train(cached("here", stages=TWO[:1]))
    train(cached("there", stages=[{"name": "a", "steps": 9}], **LISTED))
    assert "Resuming at step 7" in caplog.text


def test_a_stage_with_another_value_keeps_the_place_in_the_data():
    moved = [TWO[0], {**TWO[1], "data": {"cache": "there"}}]
    assert result(train(cached("here", stages=moved, **LISTED)).path) == uninterrupted(cached("here"))


def test_continue_keeps_the_place_in_the_data():
    expected = uninterrupted(cached("here"))
    train(cached("here", stages=TWO[:1]))
    checkpoint = str(Path("results/toy/a/checkpoint.ckpt").resolve())
    with elsewhere("continued"):
        folder = train(cached("there", stages=TWO[1:], **LISTED, **{"continue": checkpoint}))
        assert result(folder.path)["state_dict"] == expected["state_dict"]


def test_a_named_callback_with_another_value_keeps_its_state():
    def noting(file):
        callbacks = {"trouble": "toys.Saboteur", "notes": {"_target_": "habits.FiledJournal", "file": file}}
        return config(callbacks=callbacks, untracked="callbacks.notes.file")

    stop_at(noting("one"), 4)
    folder = train(noting("two"))
    assert folder.record().attempts == 2
    assert journal(folder.path) == journal(train(SHARED).path)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"untracked": "data.cach"}, 'config.yaml:.* is "data.cach", which no stage sets. Did you mean "data.cache"'),
        ({"untracked": "loader.batch_size"}, "argument of an object"),
        ({"untracked": "data"}, "argument of an object"),
        ({"untracked": "data._target_"}, "argument of an object"),
        ({"untracked": "vars.root", "vars": {"root": "x"}}, "list those that refer to it"),
        ({**LISTED, "sweep": {"data.cache": ["a", "b"]}}, "If `untracked` lists it"),
    ],
)
def test_a_key_that_cannot_be_untracked_is_refused(sections, message):
    with pytest.raises(ConfigError, match=message):
        plan(cached("here", **sections))
