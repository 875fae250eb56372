"""A run moves between machines through a folder, by `push` and `pull`. The right bits come from a run in one place."""

import os
from pathlib import Path

import pytest

import search_setups
from editing import plain_run
from harness import (
    STORE,
    command,
    config,
    elsewhere,
    plan,
    result,
    run_all,
    stop_at,
    train,
    train_on,
    uninterrupted,
    write,
)
from remotes import manifests, pulled, steps_in, with_remote
from setups import setup
from stagewise.errors import ConfigError
from stagewise.store import invalidation
from tower_setups import TOWERS, assert_same

ONE = setup("step schedule", checkpoint={"every_steps": 2, "milestones": [2]})
TWO = config(ONE, stages=[{"name": "a", "steps": 6}, {"name": "b", "steps": 6}])
PLAIN = config(checkpoint={"every_steps": 2})


def test_a_finished_run_is_taken_whole_and_nothing_is_computed_again(remote):
    settings = with_remote(TWO, remote)
    with elsewhere("first"):
        run_all(settings)
        assert command("push").endswith("Sent a, b.\n")
        assert "has all that is here" in command("push")
        expected = result("results/toy/b"), Path("results/toy/b/test.json").read_text()
    with elsewhere("second"):
        assert 'Stage "b" is taken from the remote' in pulled(settings)
        assert run_all(settings) == []
        assert (result("results/toy/b"), Path("results/toy/b/test.json").read_text()) == expected
        assert [path.name for path in Path("results/toy/a/checkpoints").iterdir()] == ["step-00000006.ckpt"]
        before = sorted(remote.glob("[fm]*/*/*"))
        assert "has all that is here" in command("push")
        assert sorted(remote.glob("[fm]*/*/*")) == before


def test_the_remote_counts_in_no_fingerprint(remote):
    assert plan(with_remote(TWO, remote)).stages[1].fingerprint == plan(TWO).stages[1].fingerprint


def test_pulling_one_stage_downloads_no_other(remote):
    settings = with_remote(TWO, remote)
    with elsewhere("first"):
        run_all(settings)
        command("push")
    with elsewhere("second"):
        pulled(settings, "b")
        assert sorted(path.parent.name for path in Path("results/toy").glob("*/*.ckpt")) == ["b"]
        assert "Only on the remote: a." in command("status")
        assert 'Did you mean "b"' in command("pull", "bb", ok=False)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"select": "best", "optimizer": {"_target_": "torch.optim.SGD", "lr": 3}},
        {"recovery": {"back_steps": 4, "spike": 50}},
    ],
    ids=["plain", "best", "recovery"],
)
def test_a_stage_goes_back_and_forth_between_two_machines_with_the_same_bits(remote, sections):
    settings = with_remote(config(ONE, **sections), remote)
    for machine, step in (("first", 4), ("second", 7), ("first", 10)):
        with elsewhere(machine):
            if remote.exists():
                pulled(settings)
            folder = stop_at(settings, step)
            assert folder.record().attempts == {4: 1, 7: 2, 10: 3}[step]
            command("push")
    with elsewhere("third"):
        assert "goes on from step 10" in pulled(settings)
        found = result(train(settings).path)
    assert found == uninterrupted(settings)


def test_a_stage_moves_between_its_rollback_and_its_end(remote):
    spoiled = config(
        model="mishaps.Unbounded",
        data={"_target_": "mishaps.Spoiled", "bad": [115]},
        loader={"batch_size": 6, "shuffle": False},
        checkpoint={"every_steps": 3},
        recovery={"spike": 6, "back_steps": 4, "skip_steps": 6},
        stages=[{"name": "a", "steps": 26}],
    )
    settings = with_remote(spoiled, remote)
    remote.mkdir()
    for machine, step in (("first", 18), ("second", 22), ("first", 24)):
        with elsewhere(machine):
            pulled(settings)
            assert len(stop_at(settings, step).record().rollbacks) == (step > 20)
            command("push")
            assert len(STORE.all_folders()) == len(manifests(remote)) == 1
    with elsewhere("second"):
        assert "goes on from step 24" in pulled(settings)
        found = result(train(settings).path)
    assert found == uninterrupted(settings)


def test_the_remote_keeps_what_retention_says_though_a_resume_takes_only_the_newest(remote):
    settings = with_remote(ONE, remote)
    with elsewhere("first"):
        for step in (4, 6):
            stop_at(settings, step)
            command("push")
        assert steps_in(remote) == [[2, 4, 6]]
    with elsewhere("second"):
        pulled(settings)
        assert [path.name for path in Path("results/toy/a/checkpoints").iterdir()] == ["step-00000006.ckpt"]
        stop_at(settings, 7)
        assert "is at step 7 here and at step 6 there" in command("status")
        command("push")
    assert steps_in(remote) == [[2, 6, 7]]
    (manifest,) = manifests(remote)
    assert {path.stem for path in remote.glob("files/*/*")} == {
        Path(one["key"]).name for one in manifest["files"].values()
    }


@pytest.mark.slow
def test_a_sharded_stage_moves_to_one_process(remote):
    tower = config(TOWERS["masked, clipped and averaged"], stages=[{"name": "a", "steps": 6}])
    settings = with_remote(config(tower, callbacks=["toys.Saboteur"]), remote)
    with elsewhere("first"):
        Path("trouble").write_text("on_train_batch_start 3 SIGTERM")
        folder = train_on(2, settings, strategy="fsdp")
        step = folder.record().step
        assert folder.checkpoint_at(step).is_dir()
        command("push")
    with elsewhere("second"):
        assert f"goes on from step {step}" in pulled(settings)
        found = result(train(settings).path)
    assert_same(found, uninterrupted(settings))


@pytest.mark.slow
def test_a_stage_with_an_adapter_sends_its_frozen_weights_once(remote):
    from language_harness import LORA, language  # which needs the extra

    settings = with_remote(language({"name": "a", "steps": 6, "adapter": LORA}), remote)
    frozen = {}
    with elsewhere("first"):
        for step in (2, 4):
            stop_at(settings, step)
            command("push")
            frozen[step] = manifests(remote)[0]["files"]["frozen.ckpt"]["key"]
    assert frozen[2] == frozen[4]
    with elsewhere("second"):
        assert "goes on from step 4" in pulled(settings)
        run_all(settings)
        command("push")
        found = result("results/toy/a"), Path("results/toy/a/adapter/adapter_model.safetensors").read_bytes()
    assert found[0] == uninterrupted(settings)
    with elsewhere("third"):
        pulled(settings)
        assert plain_run(settings) == []
        assert Path("results/toy/a/adapter/adapter_model.safetensors").read_bytes() == found[1]


def test_a_longer_stage_and_a_branch_start_from_the_remotes_checkpoints(remote, caplog):
    short = with_remote(config(PLAIN, checkpoint={"milestones": [4]}, stages=[{"name": "a", "steps": 8}]), remote)
    with elsewhere("first"):
        run_all(short)
        command("push")
    longer = config(short, stages=[{"name": "a", "steps": 12}])
    with elsewhere("second"):
        pulled(longer)
        found = result(train(longer).path)
        assert "trained the same steps up to 8" in caplog.text
    assert found == uninterrupted(longer)
    branched = config(short, stages=[*short["stages"], {"name": "b", "parent": "a@4", "steps": 2}])
    with elsewhere("third"):
        pulled(branched)
        train(branched)
        assert "trained the same steps up to 4" in caplog.text


def test_a_search_is_taken_with_its_choices_and_its_diverged_variant(remote):
    settings = with_remote(search_setups.halving(2, sweep={"optimizer.lr": [0.3, 0.01, 1e30, 0.1]}), remote)
    with elsewhere("first"):
        run_all(settings)
        command("push")
        expected = search_setups.leaders(), result("results/toy/best/last")
        assert "diverged" in str(expected[0])
    with elsewhere("second"):
        pulled(settings)
        assert not [rule for rule in run_all(settings) if not rule.startswith(("promote", "choose"))]
        assert (search_setups.leaders(), result("results/toy/best/last")) == expected


def test_a_key_that_becomes_untracked_on_the_new_machine_keeps_the_stage(remote):
    settings = with_remote(config(PLAIN, data={"_target_": "toys.Points", "count": 40}), remote)
    with elsewhere("first"):
        stop_at(settings, 5)
        command("push")
    with elsewhere("second"):
        moved = config(settings, data={"_target_": "toys.Points", "count": None}, untracked=["data.count"])
        assert "the remote has it with a different data.count" in pulled(config(moved, untracked=None))
        assert "goes on from step 5" in pulled(moved)


def test_a_forced_result_is_stored_beside_the_first_which_stays(remote):
    settings = with_remote(PLAIN, remote)
    with elsewhere("first"):
        run_all(settings)
        command("push")
        before = {path: path.read_bytes() for path in remote.glob("[fm]*/*/*")}
        invalidation.set_aside(STORE, plan(settings).stages[0], "is forced", forced=True)
        assert "nothing to take" in command("pull")
        stage = plan(settings).stages[0]
        folder = train(settings)
        assert stage.fingerprint == folder.fingerprint
        folder.update(weights="0" * 64)  # as other hardware would give
        command("push")
    assert {path: path.read_bytes() for path in before} == before
    with elsewhere("second"):
        pulled(settings)
        assert STORE.folder(stage.fingerprint).record().weights == "0" * 64


TASKS = {
    "files": {
        "shell": "mkdir ${out}/d ${out}/e; date +%N > '${out}/d/a b'; ln -s 'd/a b' ${out}/l; cp /bin/true ${out}"
    },
    "private": {"shell": "echo confidential-rows > ${out}/rows", "push": False},
    "linked": {"shell": "ln -s /etc/passwd ${out}/data"},
}


def test_a_tasks_files_are_sent_unless_it_says_not_to_or_links_to_others(remote):
    settings = with_remote(config(PLAIN, tasks=TASKS), remote)
    with elsewhere("first"):
        run_all(settings)
        command("push")
        expected = Path("results/toy/files/d/a b").read_text()
    sent = b"".join(path.read_bytes() for path in remote.glob("files/*/*"))
    assert b"confidential-rows\n" not in sent
    assert Path("/etc/passwd").read_bytes() not in sent
    with elsewhere("second"):
        pulled(settings)
        assert sorted(run_all(settings)) == ["task_linked", "task_private"]
        assert Path("results/toy/files/l").read_text() == expected
        assert Path("results/toy/files/e").is_dir()
        assert os.access("results/toy/files/true", os.X_OK)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("s3://key:hunter2hunter2@bucket/a", "holds credentials"),
        ("ftp://host/a", "Write s3://bucket/prefix"),
        ("s3:/bucket", "Write s3://bucket/prefix"),
        ("s3://bucket/../a", "Write s3://bucket/prefix"),
        ("results/copy", "overlaps with results/"),
        (["s3://bucket"], "should be an address"),
    ],
)
def test_a_wrong_address_is_refused(address, message):
    with pytest.raises(ConfigError, match=message) as caught:
        plan(config(remote=address))
    assert "hunter2" not in str(caught.value)


def test_a_folder_whose_parent_is_missing_is_not_made(remote):
    write(with_remote(PLAIN, remote / "unmounted/project"))
    assert "there is no such folder" in command("push", ok=False)
    assert not remote.exists()
