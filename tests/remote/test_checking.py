"""Not all that a remote holds can be trusted."""

import os
from pathlib import Path

import pytest

from editing import (
    COSTLY,
    by_hand,
    plain_run,
    weight,
)
from harness import (
    command,
    config,
    elsewhere,
    result,
    stop_at,
    train,
    uninterrupted,
)
from remotes import PLAIN, clone, manifests, pulled, rewrite_manifests, shared, steps_in, with_remote


def test_code_from_the_remote_is_never_run(remote):
    """A step of a kept stage is rebuilt with that stage's code, but only if this project has had that code."""
    settings = with_remote(config(COSTLY, checkpoint={"milestones": [2]}), remote)
    with clone("first", ("line.py", "GAIN = 1.0", "GAIN = 1.0 + len(str(Path('ran').touch())) * 0")):
        shared(settings)
    with clone("second"):
        branched = config(settings, stages=[*settings["stages"], {"name": "b", "parent": "a@2", "steps": 1}])
        pulled(branched)
        command("keep")
        command("pull")
        plain_run(branched)
        assert weight("b") == pytest.approx(by_hand((3, 1)))
        assert not Path("ran").exists()


def test_a_pulled_stage_has_this_projects_config(remote):
    settings = with_remote(PLAIN, remote)
    with elsewhere("first"):
        shared(settings)
    rewrite_manifests(remote, lambda one: one.update(config=one["config"].replace("toys.Net", "os.abort")))
    with elsewhere("second"):
        pulled(settings)
        assert "toys.Net" in Path("results/toy/a/config.yaml").read_text()


def _renamed(name):
    return lambda one: one["files"].update({name: one["files"]["metrics.csv"]})


@pytest.mark.parametrize(
    "change",
    [
        _renamed("../../../escaped"),
        _renamed("outputs/../../../../escaped"),
        _renamed("/tmp/escaped"),
        _renamed("stage.json"),
        lambda one: one.update(folder="../../escaped"),
        lambda one: one.update(links={"l": "../../../../escaped"}),
        lambda one: one["files"]["metrics.csv"].update(key="../first/config/config"),
        lambda one: one.update(pins={"hf://a/b": {"files": ["../../../../escaped"]}}),
        lambda one: one["outputs"]["model.safetensors"]["record"]["files"].update({"../../../escaped": "0" * 64}),
        lambda one: one.update(format=2),
    ],
)
def test_a_manifest_that_names_anything_outside_its_result_is_ignored(remote, project, change):
    settings = with_remote(config(PLAIN, stages=[{"name": "a", "steps": 1}]), remote)
    with elsewhere("first"):
        shared(settings)
    rewrite_manifests(remote, change)
    with elsewhere("second"):
        output = pulled(settings)
        assert "It is ignored" in output
        assert "Still to compute: a." in output
    assert not list(project.rglob("escaped"))


def part_of(remote, name):
    return remote / f"{manifests(remote)[0]['files'][name]['key']}.0"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(remote, damage):
    settings = with_remote(PLAIN, remote)
    with elsewhere("first"):
        for step in (4, 6):
            stop_at(settings, step)
            command("push")
    damage(part_of(remote, "checkpoints/step-00000006.ckpt"))
    with elsewhere("second"):
        output = pulled(settings)
        assert "step-00000006.ckpt is damaged or incomplete" in output
        assert "goes on from step 4" in output
        found = result(train(settings).path)
    assert found == uninterrupted(settings)


def test_a_damaged_result_is_computed_and_sent_again(remote):
    settings = with_remote(PLAIN, remote)
    with elsewhere("first"):
        shared(settings)
    flip_a_bit(part_of(remote, "checkpoint.ckpt"))
    with elsewhere("second"):
        assert "Still to compute: a." in pulled(settings)
        shared(settings)
    with elsewhere("third"):
        assert "is taken from the remote" in pulled(settings)
        assert plain_run(settings) == []


def test_a_checkpoint_that_is_damaged_here_is_not_sent_and_the_older_one_stays(remote):
    settings = with_remote(config(PLAIN, checkpoint={"keep_last": 1}), remote)
    with elsewhere("first"):
        stop_at(settings, 4)
        command("push")
        flip_a_bit(stop_at(settings, 6).checkpoint_at(6))
        assert "step-00000006.ckpt is damaged" in command("push", ok=False)
    assert steps_in(remote) == [[4]]
