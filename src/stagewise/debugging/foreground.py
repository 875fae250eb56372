"""`stagewise.run`: trains one stage in the caller's process, into the same results as Snakemake would."""

import bdb
import collections
import importlib
import json
import logging
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from stagewise import terminal
from stagewise.config.load import DEFAULT_FILE, load_config
from stagewise.errors import StagewiseError, how_to_continue
from stagewise.jobs.command_line import run_job
from stagewise.jobs.graph import Job, jobs_of
from stagewise.jobs.output_links import link_results
from stagewise.launch.processes import Outcome
from stagewise.launch.sender_process import sending_checkpoints
from stagewise.launch.signals import on_stop_signal
from stagewise.launch.training_job import attempt, log_writer, train_stage
from stagewise.plan.job_scopes import targets_in
from stagewise.plan.resources import for_training
from stagewise.plan.stages import Plan, Stage
from stagewise.provenance.notebook import notebook_definitions
from stagewise.provenance.reachability import Module, imported_modules
from stagewise.provenance.sources import Sources
from stagewise.recipes.writing import RecipeWriter
from stagewise.runtime import hash_seeds
from stagewise.runtime.imports import importing_from_working_directory
from stagewise.store import invalidation
from stagewise.store.folders import Store
from stagewise.store.job_context import JobContext, TaskContext
from stagewise.store.links import stage_link
from stagewise.store.locks import Descriptors
from stagewise.store.plans import load_plan, mark_in_use, remember_run, save_plan
from stagewise.store.recording import journaled
from stagewise.store.source_archives import save_definitions, sources_of
from stagewise.terminal import LabelFormatter, cause_of, users_traceback
from stagewise.training.control.interruptions import Interrupted, StopRequest
from stagewise.weights.sources.stage_inputs import hash_seed_of
from stagewise.workflow.files import config_options, workflow_options
from stagewise.workflow.planning import align_results, named_stage, outlook_for
from stagewise.workflow.remote_run import RemoteRun, jobs_for

log = logging.getLogger(__name__)

FilePath = str | os.PathLike[str]

_LINES_OF_A_FAILURE = 15
# The spec and source of each module that an earlier `run` imported, by name.
_imported_sources: dict[str, tuple[object, bytes]] = {}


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
    """Train a stage in this process. With `may_restart`, first re-exec the process under the stage's hash seed."""
    store = Store()
    with logging_to(sys.stderr.write, name), _as_stagewise_error():
        config = load_config(files, overrides)
        targets = targets_in(
            [result.settings.model_dump() for variant in config.variants for result in variant.results]
        )
        if definitions := notebook_definitions(targets):
            save_definitions(store, config.name, definitions)
        outlook = outlook_for(store, config)
        remote_run = RemoteRun(store, config, outlook.current_inputs.sources) if config.remote else None
        if remote_run:
            remote_run.remote.connect(writes=True, tolerates_outage=True)
            outlook = remote_run.outlook(partial(jobs_for, [name]))
        stage = named_stage(outlook.plan, name)
        if may_restart:
            hash_seeds.restart_with(hash_seed_of(store, stage))
        outlook.announce(config_options(files, overrides), executes=True)
        align_results(store, outlook.plan, outlook.current_inputs)
        remember_run(store, files or [DEFAULT_FILE], overrides, outlook.plan)
        # Only this process can import what a notebook has defined.
        if not definitions and (missing := _missing_jobs(store, outlook.plan, stage)):
            _run_snakemake([job.rule for job in missing], files, overrides)
            outlook = outlook_for(store, load_config(files, overrides))
        while remote_run and not remote_run.admits(_training_job(store, outlook.plan, name)):
            remote_run.wait()
            outlook = remote_run.next_outlook(partial(jobs_for, [name]))
        link_results(store, outlook.plan)
        plan_file = save_plan(store, outlook.plan, outlook.current_inputs.sources)
        plan = load_plan(plan_file)
        stage = named_stage(plan, name)
        with (
            _sharing_results(RecipeWriter(store, plan, outlook.current_inputs.sources), remote_run),
            mark_in_use(plan_file),
            current_modules(sources_of(store, stage), targets),
        ):
            for job in _missing_jobs(store, plan, stage) if definitions else ():
                _make_here(store, plan, job, plan_file)
            _train_and_convert(store, plan, stage, plan_file)
    return stage_link(store, plan, stage)


def _training_job(store: Store, plan: Plan, name: str) -> Job:
    checkpoint = store.folder(named_stage(plan, name).fingerprint).checkpoint
    return next(job for job in jobs_of(store, plan) if job.output == checkpoint)


@contextmanager
def _sharing_results(recipes: RecipeWriter, remote_run: RemoteRun | None) -> Iterator[None]:
    """Context at whose end the results get their recipes, and the remote gets what it lacks."""
    try:
        yield
    finally:
        recipes.write_all()
        if remote_run:
            remote_run.watch(recipes.plan)
            remote_run.sender.finish()


@contextmanager
def _as_stagewise_error() -> Iterator[None]:
    """Convert any exception to a StagewiseError. An unexpected one is chained as its cause, for a debugger."""
    try:
        yield
    except StagewiseError:
        raise
    except bdb.BdbQuit:
        raise StagewiseError("The debugger was quit.") from None
    except (Interrupted, KeyboardInterrupt):
        raise StagewiseError(f"The stage was interrupted. To resume, {how_to_continue()}.") from None
    except (Exception, SystemExit) as error:
        raise StagewiseError(users_traceback(error).rstrip()) from error


def _missing_jobs(store: Store, plan: Plan, stage: Stage) -> list[Job]:
    """Return the jobs that must run before the stage can train."""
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
    """Run a job in this process, after the jobs that make its missing inputs."""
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
        with journaled(store, stage, plan_file):
            check_plan(store, Plan(name=plan.name, stages=line))
        with sending_checkpoints(plan_file, stage):
            if resources.world_size == 1:
                attempt(folder, stage, partial(_train_here, job))
            else:
                log.info("The stage has several processes, so breakpoint() gets no prompt in them.")
                train_stage(job)
        record = folder.record()
        if record.state != "done":
            raise StagewiseError(record.error or f"The stage was interrupted. To resume, {how_to_continue()}.")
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
                "a set of strings, their order will differ in validation and later stages. Start Python with it set.",
                seed,
            )
        try:
            run_stage(job.store, stage, ProcessGroup.alone(stage.settings), stop)
        except (Interrupted, bdb.BdbQuit):
            return Outcome(interrupted=True)
        except SystemExit as error:
            raise StagewiseError(f"The stage's code has called exit: {cause_of(error)}") from error
    return Outcome()


class _LineHandler(logging.Handler):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self.write = write

    def emit(self, record: logging.LogRecord) -> None:
        self.write(f"{self.format(record)}\n")


@contextmanager
def logging_to(write: Callable[[str], object], label: str) -> Iterator[None]:
    """Context in which the library's log goes to `write`, line by line."""
    handlers, propagates, level = terminal.log.handlers, terminal.log.propagate, terminal.log.level
    handler = _LineHandler(write)
    handler.setFormatter(LabelFormatter(label))
    terminal.log.handlers, terminal.log.propagate = [handler], False
    terminal.log.setLevel(logging.INFO)
    try:
        yield
    finally:
        terminal.log.handlers, terminal.log.propagate = handlers, propagates
        terminal.log.setLevel(level)


@contextmanager
def like_a_job(threads: int) -> Iterator[None]:
    """Context in which torch has its default dtype, gradients enabled, and a job's thread count."""
    import torch

    environment, own_threads, dtype = dict(os.environ), torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with chdir(Path.cwd()), importing_from_working_directory(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(own_threads)
        torch.set_default_dtype(dtype)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def current_modules(sources: Sources, targets: Iterable[str]) -> Iterator[None]:
    """Context in which the targets' modules are all imported again, if any was edited since its import.

    The caller's own imports are restored afterwards.
    """
    modules = imported_modules(sources.finder({}), targets)
    modules.pop("__main__", None)
    replaced = {}
    if any(_is_stale(module) for module in modules.values() if module.name in sys.modules):
        replaced = {name: sys.modules.pop(name) for name in modules.keys() & sys.modules.keys()}
    present = modules.keys() & sys.modules.keys()
    importlib.invalidate_caches()
    try:
        yield
    finally:
        new = (modules.keys() & sys.modules.keys()) - present
        if all(_is_ours(name, module) for name, module in replaced.items()):
            _imported_sources.update({name: (sys.modules[name].__spec__, modules[name].source) for name in new})
        else:
            for name in new:
                del sys.modules[name]
            sys.modules.update(replaced)


def _is_ours(name: str, module: ModuleType) -> bool:
    """Whether an earlier `run` imported the module, and it has not been reloaded since, which replaces its spec."""
    return name in _imported_sources and _imported_sources[name][0] is module.__spec__


def _is_stale(module: Module) -> bool:
    imported = sys.modules[module.name]
    if Path(getattr(imported, "__file__", None) or "").resolve() != Path(module.path).resolve():
        return not _has_source(imported, module.source)
    if _is_ours(module.name, imported):
        return _imported_sources[module.name][1] != module.source
    return Path(module.path).stat().st_ctime > psutil.Process().create_time()


def _has_source(imported: ModuleType, source: bytes) -> bool:
    """Whether a module imported from a different path, as after a chdir, has this source."""
    file = Path(getattr(imported, "__file__", None) or "")
    return file.is_file() and file.read_bytes() == source
