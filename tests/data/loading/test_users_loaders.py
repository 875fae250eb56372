"""The samples that a user's model gets, whatever its loaders and hooks do, on any hardware and through any cut."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch

from harness import OWN, command, config, elsewhere, launch, result, rows, stop_at, train, train_through, uninterrupted
from stagewise import StagewiseError

WITNESS = config(OWN, model="habits.Witness", data="habits.Numbers", callbacks=["toys.Saboteur"])
ONE_EPOCH = [{"name": "a", "epochs": 1}]


def seen(file="seen"):
    """Each step's samples, without the steps that a stopped attempt has run past its save."""
    steps = defaultdict(list)
    for step, *samples in (map(int, line.split()) for line in Path(file).read_text().splitlines()):
        if file == "seen" and step < max(steps, default=0):
            steps = defaultdict(list, {earlier: found for earlier, found in steps.items() if earlier < step})
        steps[step] += samples
    return list(steps.values())


def all_seen():
    return [sample for step in seen() for sample in step]


def on_two_processes(how, **sections):
    data = {"_target_": "habits.ByRank", "how": how}
    return {**config(WITNESS, data=data, resources={"processes": 2}, **sections), "loader": None}


@pytest.mark.slow
def test_loaders_that_shard_or_size_themselves_by_rank_lose_no_sample():
    ways = ["sampler", "batch size", "stream", "environment"]
    stages = [{"name": f"s{number}", "epochs": 1, "data": {"how": how}} for number, how in enumerate(ways)]
    launch(on_two_processes("sampler", stages=stages, validation={"every_epochs": 1}))
    assert [len(step) for step in seen()] == [8] * 16
    assert [sorted(all_seen()[start : start + 32]) for start in range(0, 128, 32)] == [list(range(32))] * 4
    assert sorted(seen("seen in fit")[0]) == sorted([*range(32)] * 4)  # once in each validation


@pytest.mark.slow
def test_processes_that_still_have_different_data_are_refused():
    assert "processes have different training data" in launch(on_two_processes("local rank")).record().error


@pytest.mark.slow
def test_model_checkpoint_follows_its_best_on_two_processes():
    keeper = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "monitor": "distance", "dirpath": "kept"}
    folder = launch(
        on_two_processes("plain", callbacks=[{**keeper, "filename": "{step}"}], validation={"every_steps": 1})
    )
    best = min(rows(folder.path), key=lambda row: row["distance"])["step"]
    assert best > 1
    assert [path.name for path in Path("kept").iterdir()] == [f"step={best:.0f}.ckpt"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset", "changes", "levels"),
    [
        ("Levelled", "each epoch", [step // 4 for step in range(12)]),
        ("Levelled", "a transform", [step // 4 for step in range(12)]),
        ("Levelled", "each step", list(range(12))),
        ("LevelledStream", "each epoch", [step // 4 for step in range(12)]),
    ],
)
def test_what_a_hook_does_to_the_dataset_takes_effect_and_resumes(dataset, changes, levels, workers, caplog):
    model = {"_target_": "habits.Curriculum", "changes": changes}
    chosen = config(WITNESS, model=model, data=f"habits.{dataset}", loader={"workers": workers})
    folder = train_through(chosen, "on_train_batch_start 5 SIGTERM", "on_train_batch_start 7 SIGTERM")
    assert seen() == [[level] * 8 for level in levels]
    assert "not exact" not in caplog.text
    assert b"cache" not in folder.checkpoint.read_bytes().replace(b"forward_cache", b"")


def test_a_hook_reaches_the_dataset_behind_a_holdout():
    model = {"_target_": "habits.Curriculum", "changes": "each epoch"}
    chosen = config(WITNESS, model=model, data="habits.Levelled", holdout={"validation": 0.25})
    train_through(chosen, "on_train_batch_start 3 SIGTERM")
    assert seen() == [[step // 3] * 8 for step in range(12)]


@pytest.mark.parametrize(("every", "levels"), [(1, [0, 4, 8]), (None, [0, 0, 0])])
def test_a_data_module_makes_its_loader_after_a_resume_as_it_did_before(every, levels, caplog):
    model = {"_target_": "habits.Curriculum", "changes": "the data module"}
    chosen = config(WITNESS, model=model, data="habits.Rebuilding", loader={"rebuild_every_epochs": every})
    train_through(chosen, *(f"on_train_batch_start {step} SIGTERM" for step in (1, 5, 7, 9)))
    assert seen() == [[level] * 8 for level in levels for _ in range(4)]
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("own_workers", "workers"), [(1, None), (0, None), (1, 0), (0, 2)])
def test_worker_init_fn_reaches_the_users_dataset_with_any_worker_count(streams, own_workers, workers):
    data = {"_target_": "habits.initialised", "streams": streams, "workers": own_workers}
    train(config(WITNESS, data=data, loader={"workers": workers}, validation={"every_epochs": 1}, stages=ONE_EPOCH))
    assert all_seen() == seen("seen in fit")[0] == [5] * 32


def test_a_stream_that_was_written_for_workers_only_is_read():
    train(config(WITNESS, data="habits.ForWorkersOnly", loader={"workers": 1}, stages=ONE_EPOCH))
    assert all_seen() == list(range(32))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stream", ["Forgetful", pytest.param("hugging_face_stream", marks=pytest.mark.slow)])
def test_a_stream_whose_state_leaves_out_its_buffer_resumes_exactly_with_any_worker_count(stream, workers):
    chosen = config(WITNESS, data=f"habits.{stream}", loader={"batch_size": 4}, stages=[{"name": "a", "epochs": 2}])
    cuts = [f"on_train_batch_start {step} SIGTERM" for step in (9, 30, 47, 49, 60)]
    train_through(config(chosen, loader={"workers": workers}), *cuts)
    assert (len(seen()), sorted(all_seen()[:200])) == (100, list(range(200)))
    interrupted = seen()
    with elsewhere("uninterrupted"):
        train(chosen)
        assert interrupted == seen()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_has_changed_unseen_stops_the_resume(workers, monkeypatch):
    chosen = config(WITNESS, data="habits.LevelledStream", loader={"workers": workers})
    stop_at(chosen, 2)
    monkeypatch.setattr("habits.LevelledStream.level", 1)
    with pytest.raises(StagewiseError, match="training stream .*samples.*same order.*stagewise keep"):
        train(chosen)
    assert not any(all_seen())
    monkeypatch.setattr("habits.LevelledStream.level", 0)
    train(chosen)
    assert seen() == [[0] * 8] * 12


@pytest.mark.parametrize("count", [64, 16])
def test_a_dataset_of_another_size_is_named_and_its_epoch_starts_again(count, caplog):
    chosen = config(WITNESS, stages=ONE_EPOCH)
    Path("count").write_text("40")
    stop_at(chosen, 3)
    Path("count").write_text(str(count))
    command("keep")
    train(chosen)
    assert f"training data has changed since the checkpoint: 40 samples against {count}" in caplog.text
    assert sorted(all_seen()[24:]) == list(range(count))


def test_a_dataset_whose_samples_have_changed_unseen_stops_the_resume(monkeypatch):
    stop_at(WITNESS, 3)
    with monkeypatch.context() as patched:
        patched.setattr("habits.Numbers.__getitem__", lambda self, index: torch.tensor(index + 1))
        with pytest.raises(StagewiseError, match="changed since the checkpoint: the samples' contents differ"):
            train(WITNESS)
    assert result(train(WITNESS).path) == uninterrupted(WITNESS)


def test_a_dataset_with_other_samples_goes_on_once_it_is_kept(caplog):
    Path("offset").write_text("0")
    stop_at(WITNESS, 4)
    Path("offset").write_text("100")
    command("keep")
    train(WITNESS)
    assert sorted(all_seen()[32:64]) == list(range(100, 132))
    assert "The stage was kept" in caplog.text
