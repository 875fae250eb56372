"""The current state of each stage, task and job of a plan."""

import functools
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stagewise.config.result_references import Reference
from stagewise.errors import some_of
from stagewise.jobs.graph import Job, jobs_of
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.made_from import Span
from stagewise.report.changes import why_it_trains_again
from stagewise.report.kept_steps import kept_steps_text
from stagewise.report.sizes import size_rows
from stagewise.runtime import slurm
from stagewise.store import locks, submissions
from stagewise.store.attempts import Attempt, attempts_at
from stagewise.store.folders import Store
from stagewise.store.job_groups import JobGroup
from stagewise.store.links import stage_link
from stagewise.store.plans import plans_in_use
from stagewise.store.task_folders import is_finished
from stagewise.store.validity import StoredVersion

Metrics = dict[str, float | None]


@dataclass
class StageStatus:
    """One stage's row in `stagewise status`. `--json` gives these fields."""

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
    kept_steps: str | None = None  # what a stage keeps after an edit, and how it can keep more
    outdated_because: list[str] = field(default_factory=list)
    kept_over: list[str] = field(default_factory=list)  # edits since its last step that `keep` accepted
    spans: list[dict[str, Any]] = field(default_factory=list)  # each with `from_step`, `code` and `changes`
    inexact: list[str] = field(default_factory=list)  # each accepted inexact resume, and nondeterministic kernels
    parent: str | None = None  # such as base, or base@4000
    evaluations: dict[str, Metrics] = field(default_factory=dict)  # the entries of `evaluations`, by label
    rollbacks: list[dict[str, Any]] = field(default_factory=list)  # each with `step`, `at`, `steps` and `cause`
    sizes: list[dict[str, Any]] = field(default_factory=list)  # for a range of nodes; see `size_rows`
    # Only for a stage that trains on tokens:
    tokens: int | None = None
    tokens_per_second: float | None = None
    peak_memory_mb: float | None = None


@dataclass
class TaskStatus:
    """One task's row in `stagewise status`. `--json` gives these fields."""

    name: str
    variant: str
    state: str
    metrics: Metrics = field(default_factory=dict)
    attempts: int = 0
    seconds: float = 0
    slurm_job: str | None = None
    error: str | None = None
    log: str | None = None
    outdated_because: list[str] = field(default_factory=list)
    kept_over: list[str] = field(default_factory=list)


class RunStatus:
    """Reads the state of a plan's stages and jobs from the store, the locks and Slurm's queue."""

    def __init__(self, store: Store, plan: Plan, causes: Mapping[Path, list[str]] | None = None) -> None:
        """`causes` maps the output of each outdated job to the reasons why."""
        self.causes = causes or {}
        self.store = store
        self.plan = plan
        self.jobs = jobs_of(store, plan)
        self.failures: dict[str, tuple[Job, str]] = {}  # by fingerprint, the first secondary job that failed
        self.main_jobs = {job.owner.fingerprint: job for job in self.jobs if job.spec.makes_result}
        for job in self.jobs:
            whole_stage = job.owner.whole_stage if isinstance(job.owner, Stage) else None
            if (whole_stage or not job.spec.makes_result) and (error := job.error()):
                self.failures.setdefault(whole_stage or job.owner.fingerprint, (job, error))

    @functools.cached_property
    def _queue(self) -> dict[str, slurm.QueuedJob]:
        with suppress(slurm.SlurmError):
            return slurm.queue()
        return {}

    @functools.cached_property
    def _has_live_run(self) -> bool:
        return bool(plans_in_use(self.store))

    def result_state(self, result: Stage | Task) -> str:
        """The state of a stage's training, or of a task. It is running only while someone holds its lock."""
        folder = self.store.folder(result.fingerprint)
        recorded = folder.record().state
        if recorded == "done":
            return "done" if is_finished(self.store, result) and not folder.is_built_on_replaced() else "waiting"
        if locks.is_held(folder.lock):
            return "running"
        if self._queued_job(result):
            return "waiting"
        return "interrupted" if recorded == "running" else recorded

    def _queued_job(self, result: Stage | Task) -> str | None:
        """Return the id of the result's Slurm job, if it is in the queue."""
        if (group := JobGroup.of(self.store, result.fingerprint)).template() and (jobs := group.queued(self._queue)):
            return jobs[0]
        submission = submissions.last_submission(self.store, self.main_jobs[result.fingerprint].output)
        return submission.number if submission and submission.state_in(self._queue) else None

    def job_state(self, job: Job) -> str:
        if job.output in self.causes:
            return "outdated"
        training = self.result_state(job.owner)
        if job.spec.makes_result:
            return training
        if job.spec.prepares_training:
            is_done = job.output.exists() or training == "done"
        else:
            is_done = job.output.exists() and training == "done"
        if is_done:
            return "done"
        if job.error():
            return "failed"
        if not job.log.exists():
            return "waiting"
        return "running" if self._has_live_run else "interrupted"

    def of(self, stage: Stage) -> StageStatus:
        folder = self.store.folder(stage.fingerprint)
        record, state = folder.record(), self.result_state(stage)
        status = StageStatus(
            name=stage.name,
            variant=stage.variant,
            state=state,
            step=record.reached or record.step,
            end=_planned_end(stage),
            best=record.best,
            ended_by=record.ended_by,
            attempts=record.attempts,
            slurm_job=record.slurm_job,
            parent=str(Reference(stage.parent_name, stage.parent_step)) if stage.parent_name else None,
            rollbacks=[
                {**rollback.model_dump(include={"step", "at", "steps"}), "cause": rollback.cause}
                for rollback in record.rollbacks
            ],
        )
        for label, request in stage.evaluation_requests.items():
            is_current = state == "done" or request.step is not None
            if is_current and (metrics := _stored_metrics(folder.further_evaluation(stage, request))):
                status.evaluations[label] = metrics
        _add_progress(status, attempts_at(folder))
        if state == "done":
            status.end = status.step
            status.validation = _stored_metrics(folder.evaluation(stage, "validation"))
            status.test = _stored_metrics(folder.evaluation(stage, "test"))
        else:
            status.slurm_job = self._queued_job(stage) or record.slurm_job
            if not record.attempts or record.state == "done":
                status.trains_again_because = why_it_trains_again(self.store, self.plan, stage)
            if status.trains_again_because and (link := stage_link(self.store, self.plan, stage)).is_symlink():
                keys = [reason.partition(": ")[0] for reason in status.trains_again_because]
                status.kept_steps = kept_steps_text(stage, self.store.folder(link.resolve().name), keys)
        if stage.diverged and state != "running":
            status.state, status.error, status.seconds_left = "diverged", stage.diverged, None
            status.log = str(stage_link(self.store, self.plan, stage) / folder.train_log.name)
        elif state == "failed":
            status.error = record.error
            status.log = str(stage_link(self.store, self.plan, stage) / folder.train_log.name)
        elif state != "running" and stage.fingerprint in self.failures:
            job, error = self.failures[stage.fingerprint]
            status.state = "failed"
            status.error = f"{job.rule}: {error}"
            status.log = str(job.log)
        status.spans = _span_rows(record.made_from.spans)
        status.inexact = [*record.made_from.inexact, *filter(None, [record.made_from.nondeterministic])]
        self._add_edits(status, stage)
        return status

    def of_task(self, task: Task) -> TaskStatus:
        record, state = self.store.folder(task.fingerprint).record(), self.result_state(task)
        slurm_job = self._queued_job(task) or record.slurm_job
        status = TaskStatus(task.name, task.variant, state, attempts=record.attempts, slurm_job=slurm_job)
        if state == "done" and record.task:
            status.metrics = record.task.metrics
            status.seconds = record.made_from.seconds
        if state == "failed":
            status.error = record.error
            status.log = str(self.main_jobs[task.fingerprint].log)
        elif state != "running" and task.fingerprint in self.failures:
            job, error = self.failures[task.fingerprint]
            status.state = "failed"
            status.error = f"{job.rule}: {error}"
            status.log = str(job.log)
        self._add_edits(status, task)
        return status

    @functools.cached_property
    def _outdated_jobs(self) -> dict[str, list[Job]]:
        """The outdated jobs, by the fingerprint of their stage or task."""
        found: dict[str, list[Job]] = {}
        for job in self.jobs:
            if job.output in self.causes:
                found.setdefault(job.owner.fingerprint, []).append(job)
        return found

    def _add_edits(self, status: StageStatus | TaskStatus, result: Stage | Task) -> None:
        decisions = StoredVersion.in_folder(self.store.folder(result.fingerprint)).kept()
        status.kept_over = decisions[-1].edits if decisions else []
        jobs = self._outdated_jobs.get(result.fingerprint, [])
        if main := next((job for job in jobs if job.spec.makes_result), None):
            status.outdated_because = self.causes[main.output]
        else:
            status.outdated_because = [
                f"{job.general_name}: {cause}" for job in jobs for cause in self.causes[job.output]
            ]
        if jobs and status.state != "running":
            status.state = "outdated"


def _span_rows(spans: list[Span]) -> list[dict[str, Any]]:
    """Return a row for each span, whose `changes` say how it differs from the previous one."""
    return [
        {
            "from_step": span.from_step,
            "code": span.code.archive,
            "changes": [*span.kept, *span.differences_from(before)],
        }
        for before, span in zip([*spans[:1], *spans], spans, strict=False)
    ]


def history_text(status: StageStatus | TaskStatus) -> list[str]:
    """Describe each change of code, data, packages or hardware, each inexact resume, and any kept edits."""
    spans = status.spans if isinstance(status, StageStatus) else []
    if isinstance(status, StageStatus) and status.sizes:  # which show the changes of size
        spans = [
            {**span, "changes": [one for one in span["changes"] if not one.startswith("processes ")]} for span in spans
        ]
    phrases = [
        f"resumed from step {span['from_step']:,} with: {some_of(span['changes'])}"
        + (
            f" (code {before['code']}, then {span['code']})"
            if before["code"] and span["code"] != before["code"]
            else ""
        )
        for before, span in itertools.pairwise(spans)
        if span["changes"]
    ]
    return [
        *phrases,
        *(f"is inexact: {cause}" for cause in (status.inexact if isinstance(status, StageStatus) else ())),
        *([f"is kept, although made before these edits: {some_of(status.kept_over)}"] * bool(status.kept_over)),
    ]


def _add_progress(status: StageStatus, attempts: list[Attempt]) -> None:
    """Fill in the time spent, and what the last attempt that made a step has reported."""
    status.seconds = sum(attempt.seconds for attempt in attempts)
    status.gpu_hours = sum(attempt.seconds * attempt.gpus for attempt in attempts) / 3600
    status.sizes = size_rows(attempts)
    last = next((attempt for attempt in reversed(attempts) if attempt.step is not None), None)
    if last is None:
        return
    status.speed = last.speed
    status.tokens = last.tokens
    status.tokens_per_second = last.tokens_per_second
    status.peak_memory_mb = last.peak_memory_mb
    status.end = last.end or status.end
    status.latest = {name: value if math.isfinite(value) else None for name, value in last.metrics.items()}
    if status.state == "running":
        status.step = max(status.step or 0, last.step or 0)
    if status.state != "done" and last.speed and status.end:
        status.seconds_left = max(0, status.end - (status.step or 0)) / last.speed


def _stored_metrics(file: Path) -> Metrics:
    metrics: Metrics = json.loads(file.read_bytes())["metrics"] if file.exists() else {}
    return metrics


def _planned_end(stage: Stage) -> int | None:
    if stage.settings.steps is None or stage.start is None:
        return stage.settings.until_step
    return stage.start + stage.settings.steps


def usage_text(status: StageStatus) -> list[str]:
    """Return the token and memory figures of a stage that trains on tokens; empty for any other."""
    if status.peak_memory_mb is None:
        return []
    figures = [
        ("{:,} seen", status.tokens),
        ("{:,.0f} a second", status.tokens_per_second),
        ("grad_norm {:.3g}", status.latest.get("grad_norm")),
        ("peak {:,.0f} MB", status.peak_memory_mb),
    ]
    return [layout.format(value) for layout, value in figures if value is not None]


def metrics_text(metrics: Metrics, limit: int = 6) -> list[str]:
    """The first few metrics, each as its name and its value."""
    shown = [(name, value) for name, value in metrics.items() if name != "epoch"][:limit]
    return [f"{name} {'not finite' if value is None else f'{value:.4g}'}" for name, value in shown]


class TreeRow(NamedTuple):
    """One stage in a table."""

    stage: Stage
    lines: str  # the tree lines before its name, such as "│  └─ "
    lines_below: str  # the tree lines for the rest of a multi-line row

    @property
    def origin(self) -> str:
        """The text after its name, which says from which step it branches."""
        return "" if self.stage.parent_step is None else f" from step {self.stage.parent_step:,}"


def tree_rows(stages: Sequence[Stage]) -> list[TreeRow]:
    """Return the stages in tree order. Only a fork indents, so an unforked chain is a plain list."""
    children = defaultdict(list)
    for stage in stages:
        children[stage.variant, stage.parent_name].append(stage)

    def rows(stage: Stage, lines: str, indent: str) -> Iterator[TreeRow]:
        following = children[stage.variant, stage.name]
        forks = bool(following) and following[0].branch != stage.branch
        yield TreeRow(stage, lines, indent + "│" if forks else indent)
        for child in following:
            if not forks:
                yield from rows(child, indent, indent)
            elif child is following[-1]:
                yield from rows(child, f"{indent}└─ ", f"{indent}   ")
            else:
                yield from rows(child, f"{indent}├─ ", f"{indent}│  ")

    return [row for stage in stages if stage.parent_name is None for row in rows(stage, "", "")]
