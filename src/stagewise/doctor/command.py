"""Submits the test job through Snakemake, so that the profile applies as in a run, and evaluates its findings."""

import json
import logging
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stagewise.doctor import findings
from stagewise.doctor.findings import Check, Finding, Trial
from stagewise.doctor.remote_trials import try_remote
from stagewise.errors import some_of
from stagewise.forking import client
from stagewise.launch.signals import on_stop_signal
from stagewise.plan.stages import Plan, Stage
from stagewise.provenance.packages import core_packages
from stagewise.remote.connection import Remote
from stagewise.store import atomic, locks
from stagewise.store.folders import Store
from stagewise.store.plans import save_plan
from stagewise.workflow.files import ROOT
from stagewise.workflow.planning import named_stage, read_plan

log = logging.getLogger(__name__)

_SUBMISSION = Check(
    "The job is accepted",
    "Check the partition and the account in the profile, and that a node has what the stage's resources ask for.",
)
_ARRIVAL_SECONDS = "120"
_LAST_LINES = 12


@dataclass(frozen=True)
class Verdict:
    check: Check
    problem: str | None = None

    def __str__(self) -> str:
        if self.problem is None:
            return f"ok      {self.check.claim}."
        details = f"{self.problem}\nRemedy: {self.check.remedy}".replace("\n", "\n        ")
        return f"FAILED  {self.check.claim}.\n        {details}"


def examine(name: str | None, profile: str | None, files: Sequence[Path], overrides: Sequence[str]) -> list[Verdict]:
    """Run a test job with the resources of the named or the largest stage. Its files are kept only on failure."""
    plan = read_plan(Store(), files, overrides)
    stage = named_stage(plan, name) if name else max(plan.stages, key=_size)
    store = Store(Store().path / f"doctor-{uuid.uuid4().hex[:8]}")
    trial = Trial(save_plan(store, Plan(name=plan.name, stages=[stage])))
    atomic.write_text(trial.packages, json.dumps(core_packages()))
    nodes, per_node = stage.settings.resources.min_nodes, stage.settings.resources.per_node
    log.info('Testing with the resources of "%s": %d process(es) on each of %d node(s).', stage.key, per_node, nodes)
    with locks.hold(trial.lock, lambda holder: None):
        output = _run_snakemake(trial, profile)
    verdicts = list(_verdicts(trial, stage, output))
    if len(stage.settings.node_counts) > 1 and all(verdict.check != findings.RESIZING for verdict in verdicts):
        log.info("No change of size was tried, as the job has got no further nodes.")
    if any(verdict.problem for verdict in verdicts):
        log.info("The job's files are in %s.", trial.folder)
    else:
        shutil.rmtree(trial.folder)
    if plan.remote:
        verdicts += [Verdict(*found) for found in try_remote(Remote(Store(), plan.remote))]
    return verdicts


def _size(stage: Stage) -> tuple[int, int, int]:
    resources = stage.settings.resources
    return stage.settings.node_counts[-1], resources.gpus, resources.per_node


def _run_snakemake(trial: Trial, profile: str | None) -> list[str]:
    """Run Snakemake and return its output. Only Stagewise's warnings, such as why the job waits, are shown."""
    command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(ROOT / "rules/doctor.smk"), "--nolock"]
    command += ["--profile", profile] if profile else ["--cores", "all"]
    command += ["--config", f"plan={trial.plan_file}"]
    environment = {"STAGEWISE_ARRIVAL_SECONDS": _ARRIVAL_SECONDS, **os.environ}
    environment.pop(client.ADDRESS, None)
    lines = []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        assert process.stdout is not None
        with on_stop_signal(process.terminate):
            for line in process.stdout:
                lines.append(line)
                if line.startswith("[stagewise] Warning"):
                    sys.stderr.write(line)
    atomic.write_text(trial.folder / "snakemake.log", "".join(lines))
    return lines


def _verdicts(trial: Trial, stage: Stage, output: list[str]) -> Iterator[Verdict]:
    found = trial.findings()
    log_lines = trial.log.read_text(errors="replace").splitlines(keepends=True) if trial.log.exists() else []
    if not (found or log_lines):  # Snakemake makes an empty log for a job that Slurm rejected
        yield _why_nothing_ran(output)
        return
    ranks = sum(finding.claim == findings.PROJECT.claim for finding in found)
    if ranks < stage.settings.resources.world_size:
        said = f"{ranks} of {stage.settings.resources.world_size} process(es) have started. The job's log ends with:"
        ending = _ending(log_lines)
        yield Verdict(findings.PROJECT if "chdir" in ending else findings.ENVIRONMENT, f"{said}\n{ending}")
        found = [finding for finding in found if finding.problem]
    for check in findings.CHECKS:
        if of_check := [finding for finding in found if finding.claim == check.claim]:
            yield Verdict(check, _problems(of_check))


def _why_nothing_ran(output: list[str]) -> Verdict:
    """Diagnose a job without findings. Slurm's log is in the project, so no log means the node cannot see it."""
    if not any("has been submitted" in line for line in output):
        errors = [line for line in output if "error" in line.lower() or "invalid" in line.lower()]
        return Verdict(_SUBMISSION, _ending(errors or output))
    shown = next((at for at, line in enumerate(output) if line.rstrip().endswith("ends with:")), None)
    if shown is None:
        return Verdict(findings.PROJECT, "The job has left no file in the project.")
    return Verdict(findings.ENVIRONMENT, "".join(output[shown : shown + _LAST_LINES]).rstrip())


def _ending(lines: list[str]) -> str:
    return "".join(lines[-_LAST_LINES:]).rstrip()


def _problems(found: list[Finding]) -> str | None:
    """List each distinct problem once, prefixed with the processes that have it."""
    problems = dict.fromkeys(finding.problem for finding in found if finding.problem)
    lines = [f"{some_of((one.who for one in found if one.problem == text), 4)}: {text}" for text in problems]
    return "\n".join(lines) or None
