"""The process that sends a stage's checkpoints from the machine that trains it. It ends with its standard input."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.recipes.writing import RecipeWriter
from stagewise.remote.catalog import Catalog
from stagewise.remote.connection import Remote
from stagewise.remote.sender import Sender, job_lock
from stagewise.store import locks
from stagewise.store.plans import is_in_use, load_plan, store_of
from stagewise.store.source_archives import sources_of
from stagewise.terminal import log, reporting_failure, start_logging

_SECONDS_BETWEEN_TRIES = 60


def send_for_job(plan_file: Path, key: str, job_has_ended: threading.Event) -> None:
    store, plan = store_of(plan_file), load_plan(plan_file)
    stage = plan.stage(key)
    folder, remote = store.folder(stage.fingerprint), Remote(store, str(plan.remote))
    if not _connect(remote, job_has_ended):
        return
    sender = Sender(Catalog(remote), is_of_job=True)
    sender.watch(RecipeWriter(store, plan, sources_of(store, stage)), [stage])
    sender.keep_lease(stage.fingerprint, folder.made_from)
    sender.start()
    while not job_has_ended.is_set():
        with suppress(locks.Taken), locks.hold_if_free(job_lock(folder)):
            while not (remote.failure or job_has_ended.wait(0.5)):
                pass
        job_has_ended.wait(1)
    if not is_in_use(plan_file):
        sender.finish()


def _connect(remote: Remote, job_has_ended: threading.Event) -> bool:
    is_announced = False
    while True:
        try:
            remote.ping()
        except StagewiseError as error:
            if not is_announced:
                log.info("This job cannot reach the remote (%s). The run's own machine sends for it.", error)
            is_announced = True
        else:
            return True
        if job_has_ended.wait(_SECONDS_BETWEEN_TRIES):
            return False


def main() -> None:
    plan_file, key = sys.argv[1:]
    start_logging(key)
    for number in (signal.SIGINT, signal.SIGTERM):  # the job saves a checkpoint after these
        signal.signal(number, signal.SIG_IGN)
    job_has_ended, has_sent = threading.Event(), threading.Event()

    def send() -> None:
        try:
            with reporting_failure():
                send_for_job(Path(plan_file), key, job_has_ended)
        finally:
            has_sent.set()

    threading.Thread(target=send, daemon=True).start()
    sys.stdin.readline()
    job_has_ended.set()
    if not is_in_use(Path(plan_file)):  # otherwise the run sends the rest, and this job's nodes are free at once
        has_sent.wait()
    os._exit(0)  # without waiting for a request to a host that this machine cannot reach


if __name__ == "__main__":
    main()
