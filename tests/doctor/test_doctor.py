import re
from pathlib import Path

import pytest

from harness import STORE, command, config, plan
from running import make_project
from stagewise.doctor import findings, rank
from stagewise.doctor.command import _verdicts
from stagewise.store import atomic
from stagewise.store.plans import save_plan


@pytest.mark.slow
def test_a_sound_machine_passes_and_nothing_is_left():
    make_project(config(stages=[{"name": "a", "steps": 1}, {"name": "b", "steps": 1, "resources": {"processes": 2}}]))
    said = command("doctor")
    assert '"b": 2 process(es)' in said
    assert said.count("ok  ") == 4
    assert findings.COLLECTIVES.claim in said
    assert not list(STORE.path.iterdir())


@pytest.fixture
def trial():
    return findings.Trial(save_plan(STORE, plan(config())))


def verdicts(trial, *output):
    return "\n".join(map(str, _verdicts(trial, plan(config()).stages[0], list(output))))


def test_a_lock_that_is_free_on_a_node_and_another_torch_are_named_with_their_remedies(trial):
    atomic.write_text(trial.packages, '{"torch": "1.0"}')
    with trial.trying(findings.PROJECT, "rank 0 on n1"):
        pass
    with trial.trying(findings.LOCKS, "rank 0 on n1"):
        rank._try_locks(trial, 0)
    with trial.trying(findings.ENVIRONMENT, "rank 0 on n1"):
        rank._try_environment(trial)
    said = verdicts(trial)
    assert re.search(rf"rank 0 on n1: .*lock.*\s+Remedy: {re.escape(findings.LOCKS.remedy)}", said)
    assert ", not 1.0.\n        Remedy: Install the environment" in said


def test_a_job_that_leaves_nothing_has_not_seen_the_project_or_the_environment(trial):
    submitted = "Job 0 has been submitted with SLURM jobid 7\n"
    assert verdicts(trial, submitted).startswith("FAILED  The nodes see the project")
    said = verdicts(trial, submitted, "[stagewise] 7.log ends with:\n", "python: No such file or directory\n")
    assert said.startswith(f"FAILED  {findings.ENVIRONMENT.claim}")
    Path(trial.log).write_text("srun: error: n2: task 1: Exited\n")
    assert "0 of 1 process(es) have started" in verdicts(trial, submitted)
