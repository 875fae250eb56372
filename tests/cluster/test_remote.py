"""Who sends a Slurm job's checkpoints: the job itself if it can, and else the submitting machine."""

from pathlib import Path

import pytest

from harness import config, elsewhere, result, uninterrupted
from remotes import has_step, manifests, pulled, with_remote
from running import started, wait_for
from s3 import free_port
from sandbox import TRAIN, ask, set_up
from setups import PORTABLE

pytestmark = pytest.mark.cluster

ONE = config(PORTABLE, loader={"micro_batch_size": 8}, callbacks=["toys.Pause"], checkpoint={"every_steps": 2})


def test_a_job_that_outlives_its_run_sends_its_checkpoints_and_its_result(bucket):
    settings = with_remote(ONE, bucket)
    set_up(settings)
    Path("pause").write_text("1 5")
    with started(*TRAIN) as run:
        run.wait_for(Path("waiting").exists)
    Path("waiting").unlink()
    wait_for(lambda: Path("waiting").exists() and has_step(bucket, 4))
    Path("waiting").unlink()
    wait_for(lambda: not ask("squeue", "-h"))
    with elsewhere("rented"):
        set_up(settings)
        assert 'Stage "a" is taken from the remote' in pulled(settings)
        found = result("results/toy/a")
    assert found == uninterrupted(ONE)


def test_the_submitting_machine_sends_for_nodes_without_a_network(bucket):
    set_up(with_remote(ONE, bucket))
    profile = Path("slurm/config.yaml")
    profile.write_text(profile.read_text() + f"precommand: export AWS_ENDPOINT_URL=http://127.0.0.1:{free_port()}\n")
    Path("pause").write_text("5")
    with started(*TRAIN) as run:
        run.wait_for(lambda: Path("waiting").exists() and has_step(bucket, 4))
        logs = Path(".snakemake/slurm_logs")
        wait_for(lambda: any("This job cannot reach the remote" in file.read_text() for file in logs.rglob("*.log")))
        Path("waiting").unlink()
        run.wait()
    assert [one["record"]["state"] for one in manifests(bucket)] == ["done"]
