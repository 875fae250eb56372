"""A training job: becomes the stage's one writer, trains it unless it is finished, and records how that went."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from stagewise import hash_seeds, slurm
from stagewise.errors import StagewiseError
from stagewise.launch import commands
from stagewise.launch.processes import ChildProcesses, Outcome
from stagewise.launch.progress import Progress
from stagewise.launch.signals import INTERRUPTED, Interrupted, StopRequest, on_stop_signal
from stagewise.plan.stages import Stage
from stagewise.plan.tracked_files import refuse_changed_files
from stagewise.store import atomic, locks
from stagewise.store.folders import REVISION, StageFolder, fitted_file
from stagewise.terminal import ERROR
from stagewise.training.control import deadline
from stagewise.weights import side_files
from stagewise.weights.sources.stage_inputs import hash_seed_of

log = logging.getLogger(__name__)


def train_stage(stage: Stage, plan: Path, threads: int, job: str | None = None) -> int:
    """Returns the exit status. `job` is the id of the Slurm job, if it was submitted for this stage alone."""

    def run(lock: int) -> Outcome:
        return _run_processes(stage, plan, threads, job, lock)

    try:
        with on_stop_signal(StopRequest().request):
            outcome = attempt(stage, run)
    except Interrupted:
        return INTERRUPTED
    if job and outcome.out_of_time:
        _requeue(job)
    return INTERRUPTED if outcome.interrupted else 1 if outcome.error else 0


def _requeue(job: str) -> None:
    log.info("Going back into the queue.")
    try:
        with on_stop_signal(lambda: None):  # Slurm's answer
            slurm.requeue(job)
    except slurm.SlurmError as error:
        log.info("%s. Snakemake submits a new job instead.", error)


def attempt(stage: Stage, run: Callable[[int], Outcome]) -> Outcome:
    """Call `run` with the stage's lock, if the stage needs training."""
    folder = StageFolder(stage.fingerprint)
    announced: set[str] = set()

    def announce(holder: str) -> None:
        if holder not in announced:
            announced.add(holder)
            log.info("Waiting for the stage's other writer: %s.", holder)

    with locks.hold(folder.lock, announce) as lock:
        atomic.refresh_listing(folder.path)
        if folder.outdated():
            log.info(
                "The weights that this stage was built on have changed. Its result is now in %s.",
                folder.set_aside(),
            )
        _refuse_other_claim(stage, folder)
        if folder.publish():
            log.info("Finished already; there is nothing to train.")
            return Outcome()
        with _recording_failure(stage, folder):
            refuse_changed_files(stage)
            _prepare(stage, folder)
            outcome = run(lock)
        if folder.publish():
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


def _refuse_other_claim(stage: Stage, folder: StageFolder) -> None:
    claimed = folder.relied_on()
    if any(claimed.get(name, value) != value for name, value in stage.certain_aspects.items()):
        raise StagewiseError(
            f"Since this run began, another one has taken {folder.path} for other tracked files or another schedule. "
            "Start the run again, and it gets a folder of its own."
        )


@contextmanager
def _recording_failure(stage: Stage, folder: StageFolder) -> Iterator[None]:
    """For the launcher's own errors, which no trainer is there to report."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, StagewiseError) else f"{type(error).__name__}: {error}"
        with suppress(StagewiseError, OSError):  # the disk may be the cause
            folder.update(state="failed", error=cause)
            folder.log("train").parent.mkdir(exist_ok=True)
            for path in (folder.train_log, folder.log("train")):
                with path.open("a", encoding="utf-8") as file:
                    file.write(f"[{stage.key}] {ERROR}{cause}\n")
        raise


def _prepare(stage: Stage, folder: StageFolder) -> None:
    for place in (folder.path, folder.checkpoints):
        atomic.remove_partial_files(place)
    built_on = {fingerprint: StageFolder(fingerprint).record().weights for fingerprint in stage.built_on}
    attempts = folder.record().attempts + 1
    if attempts == 1:
        folder.rely_on(stage.certain_aspects)
        folder.update(revision=REVISION)
    folder.update(
        hash_seed=hash_seed_of(stage),
        state="running",
        error=None,
        attempts=attempts,
        out_of_time=False,
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        lineage=stage.lineage,
        built_on={fingerprint: weights for fingerprint, weights in built_on.items() if weights},
    )
    if stage.blocks and not folder.blocks.exists():
        source = StageFolder(stage.blocks_from).blocks if stage.blocks_from else fitted_file(stage.blocks)
        atomic.write_text(folder.blocks, atomic.wait_until_visible(source).read_text(encoding="utf-8"))
    side_files.write_config(stage)


@contextmanager
def _logs(stage: Stage) -> Iterator[Callable[[str], None]]:
    """Writes to the terminal, to the rule's log and to the log of all attempts."""
    folder = StageFolder(stage.fingerprint)
    folder.log("train").parent.mkdir(exist_ok=True)
    with (
        folder.train_log.open("ab", buffering=0) as every,
        folder.log("train").open("ab", buffering=0) as last,
        closing(Progress(stage)) as progress,
    ):

        def write(line: str) -> None:
            if text := progress.take(line):
                progress.show(text)
                for file in (every, last):
                    with suppress(OSError, ValueError):  # a full disk is reported where it matters
                        file.write(text.encode())

        yield write


def _commands(stage: Stage, plan: Path, threads: int, job: str | None, port: int) -> list[commands.Command]:
    resources, arguments = stage.settings.resources, [str(plan), stage.key]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), hash_seeds.VARIABLE: hash_seed_of(stage)}
    try:
        if job and (seconds := slurm.seconds_left(job)) is not None:
            environment[deadline.VARIABLE] = str(time.time() + seconds)
    except slurm.SlurmError as error:
        log.warning("%s. With the time limit unknown, the stage saves only when Slurm signals it.", error)
    if job and resources.nodes > 1:
        return [commands.on_each_node(job, arguments, resources.nodes, threads, environment)]
    if resources.nodes > 1:
        log.info("Outside Slurm, the processes of all %d nodes run on this machine.", resources.nodes)
    return commands.ranks(arguments, resources.world_size, threads, environment)


def _run_processes(stage: Stage, plan: Path, threads: int, job: str | None, lock: int) -> Outcome:
    folder = StageFolder(stage.fingerprint)
    with _logs(stage) as write, commands.reserved_port() as port:
        when = time.strftime("%Y-%m-%d %H:%M:%S")
        write(f"[{stage.key}] Attempt {folder.record().attempts}, {when}, on {socket.gethostname()}.\n")
        processes = ChildProcesses(_commands(stage, plan, threads, job, port), lock, write)
        with on_stop_signal(processes.ask_to_stop):
            outcome = processes.wait()
        if outcome.error and outcome.error not in processes.errors:
            write(f"[{stage.key}] Error: {outcome.error}\n")
        return outcome
