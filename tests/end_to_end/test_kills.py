import signal
from pathlib import Path

import pytest

from harness import config, result, uninterrupted
from running import make_project, snakemake, started
from setups import TWO_STAGES

ONE_STAGE = config(TWO_STAGES, stages=[{"name": "a", "steps": 12}])
TRAIN = ("--until", "train_a")


def waiting(run):
    run.wait_for(Path("waiting").exists)


def test_after_real_kills_the_same_command_reaches_the_same_bits():
    make_project(ONE_STAGE)
    Path("trouble").write_text("on_train_batch_end 3 SIGKILL\non_validation_batch_end 9 wait")
    assert "The trainer was killed by SIGKILL" in snakemake(*TRAIN, ok=False).output
    with started(*TRAIN) as run:
        waiting(run)
        run.signal_all()
    assert "Resuming at step 8" in snakemake(*TRAIN).output
    assert result("results/toy/a") == uninterrupted(ONE_STAGE)


@pytest.mark.slow
def test_a_kill_between_the_last_step_and_the_output_trains_no_step_again():
    make_project(ONE_STAGE)
    Path("trouble").write_text("on_train_end 12 SIGKILL-all")
    snakemake(*TRAIN, ok=False)
    assert "Resuming at step 12" in snakemake(*TRAIN).output
    assert result("results/toy/a") == uninterrupted(ONE_STAGE)


@pytest.mark.slow
def test_ctrl_c_and_sigterm_finish_the_step_save_and_stop():
    make_project(ONE_STAGE)
    Path("trouble").write_text("on_train_batch_start 2 SIGINT-all\non_train_batch_start 6 wait")
    with started(*TRAIN) as run:
        run.process.wait()
        assert "Stopped at step 3, and saved" in run.output
    with started(*TRAIN) as run:
        waiting(run)
        run.process.send_signal(signal.SIGTERM)
        run.wait_for(lambda: "Stopping after this step" in run.output)
        Path("waiting").unlink()
        assert "Stopped at step 7, and saved" in run.wait(ok=False).output
    assert not Path("results/toy/a/checkpoint.ckpt").exists()
    snakemake(*TRAIN)
    assert result("results/toy/a") == uninterrupted(ONE_STAGE)


@pytest.mark.slow
def test_a_second_run_waits_for_the_first_and_trains_nothing():
    make_project(ONE_STAGE)
    Path("trouble").write_text("on_train_batch_start 5 wait")
    with started(*TRAIN) as first:
        waiting(first)
        with started(*TRAIN) as second:
            second.wait_for(lambda: "Waiting for the stage's other writer: process" in second.output)
            Path("waiting").unlink()
            first.wait()
            assert "nothing to train" in second.wait().output
    assert result("results/toy/a") == uninterrupted(ONE_STAGE)
