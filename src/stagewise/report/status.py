"""Where each stage and job of a plan stands."""

import functools
import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stagewise import slurm
from stagewise.jobs.graph import Job, jobs_of
from stagewise.plan.stages import Plan, Stage
from stagewise.report.changes import why_it_trains_again
from stagewise.store import locks, submissions
from stagewise.store.attempts import attempts_at
from stagewise.store.folders import STORE, StageFolder
from stagewise.store.links import EVALUATED, evaluation_file, stage_link
from stagewise.store.plans import is_in_use

Metrics = dict[str, float | None]


@dataclass
class StageStatus:
    name: str
    variant: str
    state: str
    step: int | None = None
    end: int | None = None
    speed: float | None = None  # steps a second
    seconds_left: float | None = None
    latest: Metrics = field(default_factory=dict)
    best: dict[str, Any] | None = None
    validation: Metrics = field(default_factory=dict)
    test: Metrics = field(default_factory=dict)
    ended_by: str | None = None
    attempts: int = 0
    seconds: float = 0
    gpu_hours: float = 0
    slurm_job: str | None = None
    error: str | None = None
    log: str | None = None
    trains_again_because: list[str] = field(default_factory=list)


class RunStatus:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.jobs = plan, jobs_of(plan)
        self.failures: dict[str, tuple[Job, str]] = {}
        for job in self.jobs:
            if job.kind != "train" and (error := job.error()):
                self.failures.setdefault(job.stage.fingerprint, (job, error))

    @functools.cached_property
    def _queue(self) -> dict[str, slurm.Queued]:
        with suppress(slurm.SlurmError):
            return slurm.queue()
        return {}

    @functools.cached_property
    def _has_live_run(self) -> bool:
        return any(map(is_in_use, (STORE / "plans").glob("*.yaml")))

    def training_state(self, stage: Stage) -> str:
        """A stage is running only while someone holds its lock, whatever its record says."""
        folder = StageFolder(stage.fingerprint)
        state = folder.record().state
        if state == "done":
            return "done" if folder.final_checkpoint() and not folder.outdated() else "waiting"
        if locks.is_held(folder.lock):
            return "running"
        return "waiting" if self._queued(stage) else "interrupted" if state == "running" else state

    def _queued(self, stage: Stage) -> str | None:
        note = submissions.last_for(StageFolder(stage.fingerprint).checkpoint)
        return note.number if note and note.state_in(self._queue) else None

    def job_state(self, job: Job) -> str:
        training = self.training_state(job.stage)
        if job.kind == "train":
            return training
        prepares = job.kind in ("fetch", "fit")
        if (job.output.exists() or training == "done") if prepares else (job.output.exists() and training == "done"):
            return "done"
        if job.error():
            return "failed"
        return ("running" if self._has_live_run else "interrupted") if job.log.exists() else "waiting"

    def of(self, stage: Stage) -> StageStatus:
        folder = StageFolder(stage.fingerprint)
        record, attempts, state = folder.record(), attempts_at(folder), self.training_state(stage)
        status = StageStatus(stage.name, stage.variant, state, record.reached or record.step, _planned_end(stage))
        status.best, status.ended_by, status.attempts = record.best, record.ended_by, record.attempts
        status.seconds = sum(attempt.seconds for attempt in attempts)
        status.gpu_hours = sum(attempt.seconds * attempt.gpus for attempt in attempts) / 3600
        status.slurm_job = record.slurm_job if state == "done" else self._queued(stage) or record.slurm_job
        if last := next((attempt for attempt in reversed(attempts) if attempt.step is not None), None):
            status.speed, status.end = last.speed, last.end or status.end
            status.latest = {name: value if math.isfinite(value) else None for name, value in last.metrics.items()}
            status.step = max(status.step or 0, last.step or 0) if state == "running" else status.step
            if state != "done" and last.speed and status.end:
                status.seconds_left = max(0, status.end - (status.step or 0)) / last.speed
        if state == "done":
            status.end = status.step
            for split in (split for split in EVALUATED if evaluation_file(stage, split).exists()):
                setattr(status, split, json.loads(evaluation_file(stage, split).read_bytes())["metrics"])
        elif not record.attempts or record.state == "done":
            status.trains_again_because = why_it_trains_again(self.plan, stage)
        if state == "failed":
            status.error, status.log = record.error, str(stage_link(self.plan, stage) / folder.train_log.name)
        elif state != "running" and stage.fingerprint in self.failures:
            job, error = self.failures[stage.fingerprint]
            status.state, status.error, status.log = "failed", f"{job.rule}: {error}", str(job.log)
        return status


def _planned_end(stage: Stage) -> int | None:
    if stage.settings.steps is None or stage.start is None:
        return stage.settings.until_step
    return stage.start + stage.settings.steps


def metrics_text(metrics: Metrics, limit: int = 6) -> list[str]:
    shown = [(name, value) for name, value in metrics.items() if name != "epoch"][:limit]
    return [f"{name} {'not finite' if value is None else f'{value:.4g}'}" for name, value in shown]
