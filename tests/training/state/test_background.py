import threading
from pathlib import Path

import pytest
import torch

import toys
from harness import bits, config, elsewhere, train
from stagewise import StagewiseError
from stagewise.checkpoints.async_writes import StagingBuffers
from stagewise.checkpoints.storage import load_checkpoint
from stagewise.training.state import checkpoint_writer


def test_training_goes_on_during_a_save_and_cannot_change_it(monkeypatch):
    with elsewhere("short"):
        expected = bits(
            load_checkpoint(train(config(stages=[{"name": "a", "steps": 4}])).checkpoint)["optimizer_states"]
        )
    moved_on, save = threading.Event(), checkpoint_writer.save_checkpoint

    def slow_save(*arguments, **options):
        assert moved_on.wait(60)
        save(*arguments, **options)

    monkeypatch.setattr(checkpoint_writer, "save_checkpoint", slow_save)
    monkeypatch.setattr(
        toys.Journal, "on_train_batch_start", lambda self, trainer, *_: trainer.global_step == 9 and moved_on.set()
    )
    folder = train(config(checkpoint={"milestones": [4]}))
    assert bits(load_checkpoint(folder.checkpoint_at(4))["optimizer_states"]) == expected


def test_a_failed_write_in_the_background_is_raised(monkeypatch):
    save = checkpoint_writer.save_checkpoint

    def failing_once(checkpoint, path, **options):
        save(checkpoint, Path("config/config.yaml/x") if checkpoint["global_step"] == 4 else path, **options)

    monkeypatch.setattr(checkpoint_writer, "save_checkpoint", failing_once)
    with pytest.raises((StagewiseError, OSError), match="config.yaml"):
        train(config(checkpoint={"milestones": [4]}))


def test_snapshots_reuse_their_buffers_and_keep_ties():
    snapshots, weight = StagingBuffers(), torch.ones(3)
    first = snapshots.take({"a": weight, "b": [weight.detach()]})
    assert first["a"] is first["b"][0]
    assert snapshots.take({"a": weight + 1})["a"].data_ptr() == first["a"].data_ptr() != weight.data_ptr()
