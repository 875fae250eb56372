import itertools
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import toys
from harness import OWN, config, elsewhere, journal, result, rows, stop_at, train, train_through, uninterrupted
from setups import EVERYTHING, SETUPS, quick_and_slow, setup


@pytest.mark.slow
@pytest.mark.parametrize("name", quick_and_slow(SETUPS))
def test_a_kill_after_every_single_step_changes_no_bit(name):
    kills = [f"on_train_batch_start {step} crash" for step in range(1, 12)]
    assert result(train_through(setup(name), *kills).path) == uninterrupted(setup(name))


@pytest.mark.parametrize("name", ["plateau", "own plateau"])
@pytest.mark.parametrize(
    "troubles",
    [
        pytest.param(["on_train_batch_end 6 crash"], id="mid-accumulation"),
        pytest.param(["on_train_epoch_start 5 crash", "on_before_optimizer_step 5 crash"], id="epoch's first step"),
        pytest.param(["on_before_optimizer_step 4 crash", "on_train_epoch_end 5 crash"], id="epoch's last step"),
        pytest.param(
            ["on_validation_start 6 crash", "on_validation_batch_end 6 crash", "on_validation_end 6 crash"],
            id="around validation",
        ),
        pytest.param(["on_save_checkpoint 7 crash"], id="while saving"),
        pytest.param(["on_train_batch_start 4 crash", "on_train_start 4 crash"], id="right after a restart"),
        pytest.param(["on_save_checkpoint 12 crash", "on_train_end 12 crash"], id="after the last step"),
        pytest.param(["on_train_batch_start 0 crash"], id="before any checkpoint"),
    ],
)
def test_every_kind_of_cut_changes_no_bit(name, troubles):
    assert result(train_through(setup(name), *troubles).path) == uninterrupted(setup(name))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    name=st.sampled_from(sorted(SETUPS)),
    seed=st.integers(0, 99),
    every=st.integers(1, 5),
    workers=st.sampled_from([0, 0, 1, 2]),
    cuts=st.dictionaries(
        st.integers(1, 11),
        st.tuples(
            st.sampled_from(["on_train_batch_start", "on_train_batch_end"]), st.sampled_from(["crash", "SIGTERM"])
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_any_cuts_with_any_settings_change_no_bit(name, seed, every, workers, cuts):
    troubles = [f"{hook} {step} {action}" for step, (hook, action) in sorted(cuts.items())]
    # A signal lets its step finish, so a cut within that same step could not strike.
    troubles = [trouble for step, trouble in zip(sorted(cuts), troubles, strict=True) if step - 1 not in cuts]
    with chdir(tempfile.mkdtemp(dir=Path.cwd())):
        cut = setup(name, seed=seed, checkpoint={"every_steps": every}, loader={"workers": workers})
        assert result(train_through(cut, *troubles).path) == uninterrupted(setup(name, seed=seed))


@pytest.mark.slow
def test_without_reseeding_a_cut_does_change_the_result(monkeypatch):
    monkeypatch.setattr("stagewise.training.lightning.fit_loop.reseed", lambda seed: None)
    # Loading in this process would seed the step by accident.
    chosen = setup("step schedule", loader={"workers": 1})
    cut = result(train_through(chosen, "on_train_batch_start 7 crash").path)
    assert cut["state_dict"] != uninterrupted(chosen)["state_dict"]


def test_hooks_come_in_the_order_and_with_the_counters_of_plain_lightning():
    import lightning.pytorch as pl
    from omegaconf import OmegaConf

    plain = toys.Journal()
    pl.Trainer(
        max_epochs=2,
        accumulate_grad_batches=2,
        callbacks=[plain],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        accelerator="cpu",
    ).fit(
        toys.Algorithm(OmegaConf.create({"lr": 0.01})),
        torch.utils.data.DataLoader(toys.Points(), 4),
        torch.utils.data.DataLoader(toys.Points("validation"), 4),
    )
    chosen = config(OWN, **{**EVERYTHING, "validation": {"every_epochs": 1}}, stages=[{"name": "a", "epochs": 2}])
    folder = train_through(chosen, "on_train_batch_start 3 crash", "on_train_epoch_start 5 crash")
    assert journal(folder.path) == plain.entries


def test_metrics_have_no_gap_or_repeat_after_steps_were_lost():
    folder = train_through(config(checkpoint={"every_steps": 5}), "on_train_batch_start 9 crash")
    assert [row["step"] for row in rows(folder.path)] == list(range(1, 13))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step schedule", "own warm-up", "by hand", "stream", "stateful stream"])
def test_workers_validation_and_logging_never_change_the_weights(name):
    quiet = setup(name, validation=None, checkpoint=None, trainer={"log_every_steps": 50})
    busy = setup(name, validation={"every_steps": 1}, loader={"workers": 2})
    assert result(train(busy).path)["state_dict"] == uninterrupted(quiet)["state_dict"]


def test_resuming_reads_no_earlier_sample_again(monkeypatch):
    chosen = config(checkpoint={"every_steps": 1}, data={"_target_": "toys.Points", "count": 400})
    read, original = [], toys.Points.__getitem__
    monkeypatch.setattr(toys.Points, "__getitem__", lambda self, i: read.append(i) or original(self, i))
    train_through(chosen, "on_train_batch_start 8 SIGTERM")
    assert len(set(read)) == 12 * 8
    assert len(read) == (12 + 2) * 8  # two steps follow the save for a stop


def test_a_stateful_stream_is_not_replayed(caplog):
    toys.StatefulStream.reads = 0
    chosen = config(data={"_target_": "toys.StatefulStream", "count": 400})
    train_through(chosen, "on_train_batch_start 8 SIGTERM")
    assert toys.StatefulStream.reads == (12 + 2 + 2) * 8  # each attempt reads one step ahead, and two follow a stop
    assert "replays" not in caplog.text


def test_a_stream_without_state_says_that_it_is_replayed(caplog):
    train(config(data={"_target_": "toys.Stream"}))
    assert "has no state_dict, so a resume replays it" in caplog.text


def test_a_resume_under_other_conditions_says_so(caplog):
    Path("trouble").write_text("on_train_batch_start 3 SIGTERM")
    chosen = config(model={"_target_": "toys.Net", "norm": False}, callbacks=["toys.Saboteur"])
    train(chosen)
    train(config(chosen, loader={"micro_batch_size": 4}))
    assert "Resuming at step 4" in caplog.text
    assert "micro_batch_size was 8 and is 4" in caplog.text


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_stop_signal_finishes_the_step_and_saves_but_is_not_done(name):
    Path("trouble").write_text(f"on_train_batch_start 6 {name}")
    folder = train(config(loader={"micro_batch_size": 4}))
    assert (folder.record().state, folder.record().step) == ("interrupted", 7)
    assert [path.name for path in folder.checkpoints.iterdir()] == ["step-00000007.ckpt"]
    assert not folder.checkpoint.exists()


def test_a_clean_stage_gives_no_warning(caplog):
    train(setup("own warm-up"))
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


def test_the_clock_decides_nothing_but_when_to_save_and_validate():
    ticks = itertools.count(0, 20)
    timed = config(checkpoint={"every_minutes": 1, "keep_last": 99}, validation={"every_minutes": 2})
    folder = train(timed, clock=lambda: next(ticks))
    assert 2 < len(list(folder.checkpoints.iterdir())) < 12
    assert 0 < len(journal(folder.path, "validation")) < 6
    with elsewhere("plain"):
        plain = result(train(config()).path)
    assert result(folder.path)["state_dict"] == plain["state_dict"]


def test_a_deleted_metrics_table_comes_back_on_a_resume():
    stop_at(config(), 7).metrics.unlink()
    assert result(train(config()).path) == uninterrupted(config())


def test_a_resume_on_another_model_of_gpu_warns(monkeypatch, caplog):
    monkeypatch.setattr("stagewise.training.parallel.process_group.ProcessGroup.gpu_model", lambda _: "A100")
    stop_at(config(), 3)
    monkeypatch.setattr("stagewise.training.parallel.process_group.ProcessGroup.gpu_model", lambda _: "H100")
    train(config())
    assert "gpu was A100 and is H100" in caplog.text


def test_only_a_result_holds_the_curves():
    folder = train(config(checkpoint={"every_steps": 5}, stages=[{"name": "a", "steps": 2}, {"name": "b", "steps": 6}]))
    files = [folder.checkpoint_at(5), folder.checkpoint]
    assert [len(torch.load(file)["stagewise"]["curves"]) for file in files] == [0, 2]
