import os
import resource
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from harness import config, result, stop_at, train, uninterrupted
from stagewise import StagewiseError
from stagewise.checkpoints import checksums
from stagewise.checkpoints.storage import save_checkpoint

OFTEN = config(checkpoint={"every_steps": 2, "keep_last": 3})


def steps(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.checkpoints.glob("*.ckpt"))


@pytest.mark.parametrize(
    ("section", "kept"),
    [
        ({}, [12]),
        ({"every_steps": 2}, [10, 12]),
        ({"every_epochs": 1, "keep_last": 9}, [5, 10, 12]),
        ({"every_steps": 1, "keep_last": 1, "milestones": [3], "keep_every_steps": 5}, [3, 5, 10, 12]),
    ],
)
def test_the_last_few_and_the_milestones_stay(section, kept):
    assert steps(train(config(checkpoint=section))) == kept


def test_a_finished_stages_checkpoint_is_stored_once():
    folder = train(config())
    assert folder.checkpoint.samefile(folder.checkpoint_at(12))


def test_the_newest_is_told_by_its_recorded_step(caplog):
    folder = stop_at(OFTEN, 6)
    os.utime(folder.checkpoint_at(6), (0, 0))
    folder.checkpoint_at(2).rename(folder.checkpoint_at(11))
    train(OFTEN)
    assert "Resuming at step 6" in caplog.text


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(at * (len(data) - 1))] ^= 1
    path.write_bytes(data)


def test_damaged_checkpoints_are_named_and_passed_over(caplog):
    folder = stop_at(OFTEN, 6)
    os.truncate(folder.checkpoint_at(6), 1000)
    flip(folder.checkpoint_at(4))
    assert result(train(OFTEN).path) == uninterrupted(OFTEN)
    assert "step-00000006.ckpt is cut off" in caplog.text
    assert "step-00000004.ckpt is damaged" in caplog.text
    assert "Resuming at step 2" in caplog.text


def test_with_no_readable_checkpoint_a_stage_does_not_start_again_unasked():
    folder = stop_at(config(), 6)
    flip(folder.checkpoint_at(6))
    for _ in range(2):
        with pytest.raises(StagewiseError, match="None of this stage's checkpoints is readable"):
            train(config())


@given(st.floats(0, 1) | st.floats(0.9, 1))
def test_any_flipped_bit_is_noticed(at):
    save_checkpoint({"global_step": 3, "weights": torch.ones(9)}, Path("file"))
    assert checksums.verify(Path("file")).step == 3
    flip(Path("file"), at)
    with pytest.raises(checksums.DamagedCheckpoint):
        checksums.verify(Path("file"))


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole():
    chosen = config(checkpoint={"every_steps": 2, "keep_last": 1})
    folder = stop_at(chosen, 4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (folder.checkpoint_at(4).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(StagewiseError, match="step-00000006.ckpt could not be written.*Free some space"):
            save_checkpoint(torch.load(folder.checkpoint_at(4)), folder.checkpoint_at(6))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(folder.checkpoints.iterdir()) == [folder.checkpoint_at(4)]
    assert result(train(chosen).path) == uninterrupted(chosen)


def test_an_old_checkpoint_stays_until_a_newer_one_is_safe(monkeypatch):
    chosen = config(checkpoint={"every_steps": 2, "keep_last": 1})
    folder = stop_at(chosen, 4)

    def die(checkpoint, file):
        file.write(b"half")
        raise toys.Crash

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", die)
        with pytest.raises(toys.Crash):
            train(chosen)
    assert steps(folder) == [4]
    assert result(train(chosen).path) == uninterrupted(chosen)


def test_a_loss_that_is_not_finite_stops_the_stage_before_it_is_saved(monkeypatch):
    folder = stop_at(OFTEN, 4)
    monkeypatch.setattr(toys.Net, "forward", lambda self, inputs: self.head(self.body(inputs)) * float("nan"))
    with pytest.raises(StagewiseError, match="The loss is not finite .* at step 5"):
        train(OFTEN)
    assert steps(folder) == [2, 4]


def test_an_overflow_that_the_gradient_scaler_skips_is_no_error():
    folder = train(config(trainer={"precision": "16-mixed"}, loss={**OFTEN["loss"], "reduction": "sum"}))
    assert torch.load(folder.checkpoint)["MixedPrecision"]["scale"] < 2**16
