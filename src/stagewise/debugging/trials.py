"""Runs a shortened plan's jobs in a store of their own, each in a fork.

The parent imports the libraries but none of the user's code. So each fork starts at once, in a job's clean state.
"""

import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from stagewise.config.tree import TARGET
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.splits import worker_count
from stagewise.errors import StagewiseError
from stagewise.jobs.command_line import run_job
from stagewise.jobs.graph import Job, jobs_of
from stagewise.launch.commands import GRACE_SECONDS, reserved_port
from stagewise.launch.processes import Outcome
from stagewise.launch.signals import on_stop_signal
from stagewise.launch.training_job import attempt
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.store.folders import Store
from stagewise.store.job_context import JobContext, TaskContext
from stagewise.store.locks import Descriptors
from stagewise.terminal import ERROR, reporting_failure, start_logging
from stagewise.training.checks.traces import StepTrace, Tracer
from stagewise.training.control.interruptions import INTERRUPTED, Interrupted, StopRequest
from stagewise.training.lightning.internals import is_accumulating
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.runner import run_stage


class TrialStep(StepTrace):
    """A step's trace, with the loader settings that later trials vary."""

    batch_size: int
    micro_batch_size: int
    workers: int


class FileTracer(Tracer):
    """Writes each step of each process into `folder`, and asks for a stop after each step in `stops`."""

    def __init__(self, folder: str, stops: Sequence[int]) -> None:
        super().__init__(thorough=True)
        self.folder = Path(folder)
        self.stops = stops
        self.step = 0  # the stage's first step is 1

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step = state_dict["step"]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.trace.batches:
            self.step += 1
            if self.step in self.stops:
                signal.raise_signal(signal.SIGTERM)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if is_accumulating(trainer):
            return
        data = trainer.train_dataloader
        assert isinstance(data, TrainingData)
        step = TrialStep(
            **dict(self.take()),
            batch_size=data.layout.batch_size,
            micro_batch_size=data.layout.micro_batch_size,
            workers=worker_count(data.settings, data.source),
        )
        file = self.folder / f"{self.step:08d}" / f"{trainer.global_rank:04d}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(step.model_dump_json(), encoding="utf-8")


def read_traces(folder: Path) -> list[list[TrialStep]]:
    """Return each rank's latest trace of each step."""
    steps = sorted(folder.iterdir()) if folder.exists() else []
    return [[TrialStep.model_validate_json(file.read_bytes()) for file in sorted(step.iterdir())] for step in steps]


class FailedTrial(StagewiseError):
    """A fork has ended with an error. The message is all that it printed."""

    @property
    def cause(self) -> str:
        return str(self).rpartition(f"] {ERROR}")[2].strip()


class Trials:
    """The jobs of one plan, in a store that holds no real result."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self.store = store
        self.jobs: dict[Path, Job] = {job.output: job for job in jobs_of(store, plan)}
        self.log_file = store.root / "last-trial.log"

    def prepare(self, stage: Stage) -> None:
        """Make the stage's inputs. Gates are skipped, as a few steps of training would not pass them."""
        self._make_inputs(self.jobs[self.store.folder(stage.fingerprint).checkpoint])

    def _make_inputs(self, job: Job) -> None:
        for file in (*job.needs, *job.preparations):
            if not file.exists():
                self._make_inputs(self.jobs[file])
                self._make(self.jobs[file])

    def _make(self, job: Job) -> None:
        if isinstance(job.owner, Task):
            context = TaskContext(self.store, job.owner, job.output, job.argument)
            self.in_forks(job.rule, [lambda: pkgutil.resolve_name(job.spec.function)(context)])
        elif job.kind == "train":
            self._train(job.owner)
        else:
            run = partial(run_job, job.kind, JobContext(self.store, job.owner, job.output, job.argument))
            self.in_forks(job.rule, [run])

    def trace(self, stage: Stage, trial: str, stops: Sequence[int] = ()) -> list[list[TrialStep]]:
        """Train the stage from its start in a separate folder, stopping and resuming at each of `stops`."""
        name = f"{stage.fingerprint}-{trial}"
        folder = self.store.root / "traces" / name
        tracer = {TARGET: f"{FileTracer.__module__}.{FileTracer.__name__}", "folder": str(folder), "stops": list(stops)}
        changes = {"fingerprint": name, "lineage": name, "milestones": [], "needed_steps": {}}
        # Last in both lists, so that the user's own callbacks keep their places.
        for field in ("settings", "fingerprinted_settings"):
            if settings := getattr(stage, field):
                changes[field] = settings.model_copy(update={"callbacks": [*settings.callbacks, tracer]})
        # Keep the resume check from stopping the trial, which reports differences itself, over more steps.
        self.store.folder(name).note(inexact=["a trial"])
        for _ in range(len(stops) + 1):
            self._train(stage.model_copy(update=changes))
        return read_traces(folder)

    def _train(self, stage: Stage) -> None:
        def train(lock: Descriptors) -> Outcome:
            with reserved_port() as port:
                ranks = range(stage.settings.resources.world_size)
                statuses = self.in_forks(
                    stage.key, [partial(_train_rank, self.store, stage, rank, port) for rank in ranks]
                )
            return Outcome(interrupted=INTERRUPTED in statuses)

        if self.store.folder(stage.fingerprint).record().state != "done":
            attempt(self.store.folder(stage.fingerprint), stage, train)

    def in_forks(self, label: str, functions: Sequence[Callable[[], object]]) -> list[int | None]:
        """Call the functions in parallel forks, and return their exit statuses."""
        self.log_file.write_bytes(b"")
        context = multiprocessing.get_context("fork")
        forks = [context.Process(target=_as_a_job, args=(function, label, self.log_file)) for function in functions]
        try:
            for fork in forks:
                fork.start()
            wait([fork.sentinel for fork in forks])
            for fork in forks:
                has_failed = any(other.exitcode not in (None, 0, INTERRUPTED) for other in forks)
                fork.join(GRACE_SECONDS if has_failed else None)
        finally:
            for fork in forks:
                if fork.is_alive():
                    fork.kill()
        statuses = [fork.exitcode for fork in forks]
        if any(status not in (0, INTERRUPTED) for status in statuses):
            raise FailedTrial(self.output().strip() or f"{label} exited with status {statuses[0]}.")
        return statuses

    def output(self) -> str:
        """What the last forks have printed."""
        return self.log_file.read_text(errors="replace")


def _as_a_job(function: Callable[[], object], label: str, log_file: Path) -> None:
    output = log_file.open("a", encoding="utf-8", buffering=1)
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    sys.stdout = sys.stderr = output
    sys.path.insert(0, str(Path.cwd()))
    start_logging(label, logging.WARNING)
    with reporting_failure():
        function()


def _train_rank(store: Store, stage: Stage, rank: int, port: int) -> None:
    resources = stage.settings.resources
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0", MASTER_ADDR="127.0.0.1")
    os.environ.update(
        WORLD_SIZE=str(resources.per_node), LOCAL_WORLD_SIZE=str(resources.per_node), MASTER_PORT=str(port)
    )
    torch.set_num_threads(resources.threads or 1)
    stop = StopRequest()
    with on_stop_signal(stop.request):
        try:
            process_group = ProcessGroup.join(stage.settings)
            run_stage(store, stage, process_group, stop)
            process_group.leave()
        except Interrupted:
            sys.exit(INTERRUPTED)
