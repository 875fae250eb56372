"""A training job: locks the stage, trains it unless it is finished, and records the outcome."""

import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial

from stagewise import secret_values
from stagewise.errors import StagewiseError
from stagewise.file_digests import text_digest
from stagewise.launch import allocator, commands
from stagewise.launch.processes import ChildProcesses, Outcome
from stagewise.launch.progress import ProgressDisplay
from stagewise.launch.sender_process import sending_checkpoints
from stagewise.launch.signals import on_stop_signal
from stagewise.plan.stages import Stage
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.runtime import hash_seeds, local_gpus, slurm
from stagewise.store import atomic
from stagewise.store.divergence import record_divergence
from stagewise.store.folders import PROBE, StageFolder
from stagewise.store.job_context import JobContext
from stagewise.store.locks import Descriptors
from stagewise.store.outputs import verified_output
from stagewise.store.own_files import open_journal
from stagewise.store.recording import sole_writer
from stagewise.store.records import REVISION
from stagewise.store.source_archives import read_archive
from stagewise.store.task_folders import refuse_damaged_inputs
from stagewise.terminal import ERROR
from stagewise.training.control import interruptions
from stagewise.training.control.interruptions import DIVERGED, INTERRUPTED, Interrupted, StopRequest
from stagewise.weights.sources.stage_inputs import hash_seed_of

log = logging.getLogger(__name__)


def run_training_job(job: JobContext) -> None:
    """Entry point of the `train` rules. Exit with a non-zero status if the stage does not finish."""
    # A Slurm job may outlive its run. Any other job's checkpoints are sent by Snakemake's process.
    with sending_checkpoints(job.plan_file, job.stage) if job.slurm_job else nullcontext():
        if job.slurm_job and job.stage.settings.resources.has_range:
            from stagewise.launch.elastic.leader import train_in_group  # which builds on this module

            status = train_in_group(job)
        else:
            status = train_stage(job)
    if status:
        sys.exit(status)


def train_stage(job: JobContext) -> int:
    """Train in child processes, and return the job's exit status."""
    try:
        with on_stop_signal(StopRequest().request):
            outcome = attempt(job.folder, job.stage, partial(_run_processes, job))
    except Interrupted:
        return INTERRUPTED
    if job.slurm_job and outcome.out_of_time:
        _requeue(job.slurm_job)
    return exit_status(job, outcome)


def exit_status(job: JobContext, outcome: Outcome) -> int:
    if outcome.interrupted:
        return INTERRUPTED
    if outcome.error and job.folder.record().diverged:
        return DIVERGED
    return 1 if outcome.error else 0


def _requeue(slurm_job: str) -> None:
    log.info("Going back into the queue.")
    try:
        with on_stop_signal(lambda: None):  # Slurm answers with SIGTERM
            slurm.requeue(slurm_job)
    except slurm.SlurmError as error:
        log.info("%s. Snakemake submits a new job instead.", error)


def attempt(folder: StageFolder, stage: Stage, train: Callable[[Descriptors], Outcome]) -> Outcome:
    """Take the stage's lock, and call `train` with its descriptors unless the stage is finished."""
    with sole_writer(folder, stage) as lock:
        if folder.restore_result_names():
            log.info("Finished already; there is nothing to train.")
            return Outcome()
        with _recording_failure(folder, stage), open_journal(folder.store, stage, folder.checkpoint):
            refuse_changed_files(stage, read_archive(folder.store, stage.snapshot))
            refuse_damaged_inputs(folder.store, stage.uses.get("training", ()))
            _prepare_folder(folder, stage)
            try:
                outcome = train(lock)
                if _read_messages(folder) and not outcome.was_asked_to_stop:
                    outcome = train(lock)
                    _read_messages(folder)
            finally:
                record_divergence(folder, stage)
        if folder.restore_result_names():
            return Outcome()
        if not (outcome.interrupted or outcome.error):
            outcome = Outcome(error="The trainer exited before the stage's end, without an error.")
            log.error("%s", outcome.error)
        with suppress(StagewiseError):  # on a full disk, the cause has been printed
            folder.update(
                state="interrupted" if outcome.interrupted else "failed",
                error=outcome.error,
                out_of_time=outcome.out_of_time,
            )
        return outcome


def _read_messages(folder: StageFolder) -> bool:
    """Record any nondeterministic operation that a rank reported, and return whether a rank asked for a restart."""
    if folder.missing_kernel.exists():
        folder.note(nondeterministic=folder.missing_kernel.read_text(encoding="utf-8"))
        folder.missing_kernel.unlink()
    starts_again = folder.restart_request.exists()
    folder.restart_request.unlink(missing_ok=True)
    return starts_again


@contextmanager
def _recording_failure(folder: StageFolder, stage: Stage) -> Iterator[None]:
    """Record the launcher's own errors, which no training process can report."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, StagewiseError) else f"{type(error).__name__}: {error}"
        with suppress(StagewiseError, OSError):  # the disk may be the cause
            folder.update(state="failed", error=cause)
            folder.log("train").parent.mkdir(exist_ok=True)
            for path in (folder.train_log, folder.log("train")):
                with path.open("a", encoding="utf-8") as file:
                    file.write(f"[{stage.key}] {ERROR}{secret_values.hide(cause)}\n")
        raise


def _prepare_folder(folder: StageFolder, stage: Stage) -> None:
    """Remove what a killed attempt left, record this attempt, and write the files that training reads."""
    store = folder.store
    atomic.remove_partial_files(folder.path)
    atomic.remove_partial_files(folder.checkpoints)
    _read_messages(folder)  # left by an attempt whose launcher was killed
    folder.divergence_notice.unlink(missing_ok=True)
    folder.placeholder_mark.unlink(missing_ok=True)
    attempts = folder.record().attempts + 1
    if not folder.has_work():
        folder.update(revision=REVISION)
    if attempts > 1 and not folder.has_work():  # those attempts may have had different code or data
        (folder.path / PROBE).unlink(missing_ok=True)
        folder.blocks.unlink(missing_ok=True)
        folder.note(nondeterministic=None)
    conditions = {**folder.made_from.conditions, **stage.certain_conditions}
    folder.note(conditions=conditions, results=store.digests(stage.built_on))
    folder.update(
        hash_seed=hash_seed_of(store, stage),
        state="running",
        error=None,
        diverged=None,
        bad_samples=None,
        attempts=attempts,
        out_of_time=False,
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        lineage=stage.lineage,
        uncapped_lineage=stage.uncapped_lineage,
        declared=stage.declared,
        unramped=stage.unramped,
        ramps=stage.settings.ramps,
        former_digests=stage.former_digests,
        counted=stage.fingerprinted_settings.plain() if stage.fingerprinted_settings else None,
    )
    if stage.blocks and not folder.has_intact_blocks():
        _copy_blocks(folder, stage)
    if stage.has_hydra_folder:
        folder.hydra.mkdir(exist_ok=True)
    folder.write_config(stage)


def _copy_blocks(folder: StageFolder, stage: Stage) -> None:
    store = folder.store
    source = store.folder(stage.blocks_from).blocks if stage.blocks_from else store.fitted_file(str(stage.blocks))
    text = verified_output(atomic.wait_until_visible(source)).read_text(encoding="utf-8")
    if folder.has_work() and folder.record().blocks not in (None, text_digest(text)):
        raise StagewiseError(
            f"{folder.blocks} is missing or damaged, and {source} differs from the fit the stage began with. "
            f"Restore it from a backup, or retrain the stage: snakemake --forcerun train_{stage.name}"
        )
    atomic.write_text(folder.blocks, text)
    folder.update(blocks=text_digest(text))


@contextmanager
def log_writer(folder: StageFolder, stage: Stage) -> Iterator[Callable[[str], None]]:
    """Yield a function that writes a line to the terminal, to the rule's log and to the log of all attempts."""
    folder.log("train").parent.mkdir(exist_ok=True)
    with (
        folder.train_log.open("ab", buffering=0) as all_attempts,
        folder.log("train").open("ab", buffering=0) as this_attempt,
        closing(ProgressDisplay(folder, stage)) as display,
    ):

        def write(line: str) -> None:
            if text := secret_values.hide(display.take_report(line) or ""):
                display.show(text)
                for file in (all_attempts, this_attempt):
                    with suppress(OSError, ValueError):  # a full disk is reported where it matters
                        file.write(text.encode())

        when = time.strftime("%Y-%m-%d %H:%M:%S")
        write(f"[{stage.key}] Attempt {folder.record().attempts}, {when}, on {socket.gethostname()}.\n")
        yield write


def rank_environment(job: JobContext, port: int) -> dict[str, str]:
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        hash_seeds.VARIABLE: hash_seed_of(job.store, job.stage),
        **allocator.variables(job.stage.settings),
    }


def deadline_of(slurm_job: str) -> float | None:
    try:
        seconds = slurm.seconds_left(slurm_job)
    except slurm.SlurmError as error:
        log.warning("%s. With the time limit unknown, the stage saves only when Slurm signals it.", error)
        return None
    return None if seconds is None else time.time() + seconds


def rank_commands(job: JobContext, port: int, program: str = commands.WORKER) -> list[commands.Command]:
    """Return the commands that call `main` of the module `program` once for each of the stage's ranks."""
    resources, arguments = job.stage.settings.resources, [str(job.plan_file), job.stage.key]
    environment, nodes = rank_environment(job, port), resources.min_nodes
    if job.slurm_job and (deadline := deadline_of(job.slurm_job)):
        environment[interruptions.VARIABLE] = str(deadline)
    if job.slurm_job and nodes > 1:
        names, environment = commands.nodes_of_job(job.slurm_job, nodes), {**environment, **commands.as_first_node()}
        return [commands.on_each_node(names, arguments, job.threads, environment, program)]
    if nodes > 1:
        log.info("Outside Slurm, the processes of all %d nodes run on this machine.", nodes)
    return commands.ranks(arguments, resources.world_size, job.threads, environment, program=program)


def _run_processes(job: JobContext, lock: Descriptors) -> Outcome:
    with log_writer(job.folder, job.stage) as write, commands.reserved_port() as port:
        settings = job.stage.settings
        if not (settings.resources.gpus or settings.trainer.accelerator == "cpu") and local_gpus.has_idle_gpu():
            write(f"[{job.stage.key}] This trains on the CPU. To use the idle GPU, write resources: {{gpus: 1}}.\n")
        processes = ChildProcesses.start(rank_commands(job, port), lock, write)
        with on_stop_signal(processes.ask_to_stop):
            outcome = processes.wait()
        if outcome.error and outcome.error not in processes.errors:
            write(f"[{job.stage.key}] {ERROR}{outcome.error}\n")
        return outcome
