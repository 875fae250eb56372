"""`stagewise.run`: trains one stage in the caller's process, into the same results as Snakemake would."""

import bdb
import collections
import json
import logging
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from stagewise import hash_seeds
from stagewise.config.load import DEFAULT_FILE, load_config
from stagewise.debugging.callers_process import current_modules, like_a_job, logging_to
from stagewise.debugging.choosing import named_stage
from stagewise.errors import StagewiseError, carry_on
from stagewise.job_context import JobContext, TaskContext
from stagewise.jobs.command_line import run_job
from stagewise.jobs.graph import Job, jobs_of
from stagewise.jobs.output_links import link_results
from stagewise.launch.processes import Outcome
from stagewise.launch.signals import on_stop_signal
from stagewise.launch.training_job import attempt, log_writer, train_stage
from stagewise.plan.job_scopes import targets_in
from stagewise.plan.resources import for_training
from stagewise.plan.stages import Plan, Stage
from stagewise.provenance.notebook import notebook_definitions
from stagewise.store import invalidation
from stagewise.store.folders import Store
from stagewise.store.links import stage_link
from stagewise.store.locks import Descriptors
from stagewise.store.notebooks import save_definitions
from stagewise.store.plans import load_plan, mark_in_use, save_plan
from stagewise.store.recording import watched
from stagewise.store.runs import remember_run
from stagewise.store.source_archives import sources_of
from stagewise.terminal import cause_of, users_traceback
from stagewise.training.control.stop_request import Interrupted, StopRequest
from stagewise.weights.sources.stage_inputs import hash_seed_of
from stagewise.workflow.files import config_options, workflow_options
from stagewise.workflow.planning import align_results, outlook_for

log = logging.getLogger(__name__)

FilePath = str | os.PathLike[str]

_LINES_OF_A_FAILURE = 15


def run(
    stage: str,
    configfile: FilePath | Sequence[FilePath] | None = None,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
) -> Path:
    """Train a stage in this process, and return its folder. Snakemake first makes what the stage needs.

    `configfile` and `overrides` are Snakemake's --configfile and --config. Any failure is a StagewiseError.
    """
    files = [configfile] if isinstance(configfile, str | os.PathLike) else list(configfile or ())
    if isinstance(overrides, Mapping):
        texts = [
            f"{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    else:
        texts = [overrides] if isinstance(overrides, str) else list(overrides or ())
    return run_stage_here(stage, [Path(file) for file in files], texts)


def run_stage_here(name: str, files: Sequence[Path], overrides: Sequence[str], *, may_restart: bool = False) -> Path:
    """`may_restart` lets this process be replaced by the same command under the stage's hash seed."""
    store = Store()
    with logging_to(sys.stderr.write, name), _as_stagewise_error():
        config = load_config(files, overrides)
        targets = targets_in(
            [result.settings.model_dump() for variant in config.variants for result in variant.results]
        )
        if definitions := notebook_definitions(targets):
            save_definitions(store, config.name, definitions)
        outlook = outlook_for(store, config)
        stage = named_stage(outlook.plan, name)
        if may_restart:
            hash_seeds.restart_with(hash_seed_of(store, stage))
        outlook.announce(config_options(files, overrides), executes=True)
        align_results(store, outlook.plan, outlook.today)
        remember_run(store, files or [DEFAULT_FILE], overrides, outlook.plan)
        # Only this process can import what a notebook has defined.
        if not definitions and (missing := _missing_jobs(store, outlook.plan, stage)):
            _run_snakemake([job.rule for job in missing], files, overrides)
            outlook = outlook_for(store, load_config(files, overrides))
        link_results(store, outlook.plan)
        plan_file = save_plan(store, outlook.plan, outlook.today.sources)
        plan = load_plan(plan_file)
        stage = named_stage(plan, name)
        with mark_in_use(plan_file), current_modules(sources_of(store, stage), targets):
            for job in _missing_jobs(store, plan, stage) if definitions else ():
                _make_here(store, plan, job, plan_file)
            _train_and_convert(store, plan, stage, plan_file)
    return stage_link(store, plan, stage)


@contextmanager
def _as_stagewise_error() -> Iterator[None]:
    """The original stays the error's cause, for a debugger."""
    try:
        yield
    except StagewiseError:
        raise
    except bdb.BdbQuit:
        raise StagewiseError("The debugger was quit.") from None
    except (Interrupted, KeyboardInterrupt):
        raise StagewiseError(f"The stage was interrupted. To carry on, {carry_on()}.") from None
    except (Exception, SystemExit) as error:
        raise StagewiseError(users_traceback(error).rstrip()) from error


def _missing_jobs(store: Store, plan: Plan, stage: Stage) -> list[Job]:
    """Those that must run before the stage can train."""
    settled = invalidation.settled_results(store, plan)
    if stage.fingerprint in settled:
        return []
    jobs: dict[Path, Job] = {job.output: job for job in jobs_of(store, plan)}
    training = jobs[store.folder(stage.fingerprint).checkpoint]
    needed = [jobs[file] for file in (*training.needs, *training.waits_for)]
    return [
        job
        for job in needed
        if not job.output.exists() or not (job.spec.prepares_training or job.owner.fingerprint in settled)
    ]


def _run_snakemake(rules: list[str], files: Sequence[Path], overrides: Sequence[str]) -> None:
    log.info("Snakemake runs first: %s.", ", ".join(rules))
    command = [sys.executable, "-P", "-m", "snakemake", *rules, *workflow_options(), "--cores", "all"]
    command += config_options(files, overrides)
    last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_OF_A_FAILURE)
    # A notebook shows only what Python itself writes, and standard input is kept for the debugger.
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        assert process.stdout is not None
        with on_stop_signal(process.terminate):
            for line in process.stdout:
                sys.stderr.write(line)
                last_lines.append(line)
    if process.returncode:
        raise StagewiseError(f"Snakemake could not make what the stage needs:\n{''.join(last_lines).rstrip()}")


def _make_here(store: Store, plan: Plan, job: Job, plan_file: Path) -> None:
    """Run a job in this process, after those whose outputs it lacks."""
    jobs = {other.output: other for other in jobs_of(store, plan)}
    for file in (*job.needs, *job.waits_for):
        if not file.exists():
            _make_here(store, plan, jobs[file], plan_file)
    if isinstance(job.owner, Stage) and job.spec.makes_result:
        _train_and_convert(store, plan, job.owner, plan_file)
    elif not job.output.exists() or job.spec.makes_result:
        with like_a_job(1):
            if isinstance(job.owner, Stage):
                run_job(job.kind, JobContext(store, job.owner, job.output, job.argument))
            else:
                pkgutil.resolve_name(job.spec.function)(TaskContext(store, job.owner, job.output, job.argument))


def _train_and_convert(store: Store, plan: Plan, stage: Stage, plan_file: Path) -> None:
    from stagewise.jobs.check import check_plan

    folder, resources = store.folder(stage.fingerprint), stage.settings.resources
    threads = min(for_training(resources).threads, os.cpu_count() or 1)
    job = JobContext(store, stage, folder.checkpoint, plan_file=plan_file, threads=threads)
    with like_a_job(threads):
        line = [other for other in plan.stages if other.fingerprint in (stage.parent, stage.fingerprint)]
        with watched(store, stage, plan_file):
            check_plan(store, Plan(name=plan.name, stages=line))
        if resources.world_size == 1:
            attempt(folder, stage, partial(_train_here, job))
        else:
            log.info("The stage has several processes, so breakpoint() gets no prompt in them.")
            train_stage(job)
        record = folder.record()
        if record.state != "done":
            raise StagewiseError(record.error or f"The stage was interrupted. To carry on, {carry_on()}.")
        if not folder.model.exists():
            run_job("convert", JobContext(store, stage, folder.model))


def _train_here(job: JobContext, lock: Descriptors) -> Outcome:
    from stagewise.training.parallel.process_group import ProcessGroup
    from stagewise.training.runner import run_stage

    stage, stop = job.stage, StopRequest()

    def take_signal() -> None:
        if stop.requested:  # a second Ctrl-C does not wait for the step's end
            raise Interrupted
        stop.request()

    with log_writer(job.folder, stage) as write, logging_to(write, stage.key), on_stop_signal(take_signal):
        if hash_seeds.current() != (seed := hash_seed_of(job.store, stage)):
            log.warning(
                "Jobs run with PYTHONHASHSEED=%s, and this process does not. If your code numbers labels or layers by "
                "a set of strings, their order differs from that in validation and later stages: start Python with it.",
                seed,
            )
        try:
            run_stage(job.store, stage, ProcessGroup.alone(stage.settings), stop)
        except (Interrupted, bdb.BdbQuit):
            return Outcome(interrupted=True)
        except SystemExit as error:
            raise StagewiseError(f"The stage's code has called exit: {cause_of(error)}") from error
    return Outcome()
