"""Lets a job start while the job that it waits for is still running. Snakemake itself waits for a job's end.

So no job is started, or queued on a cluster, only to wait, and the DAG still shows the dependency.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from snakemake.iocontainers import InputFiles

from stagewise.errors import StagewiseError

_SECONDS_BETWEEN_LOOKS = 1


class EarlyStart(NamedTuple):
    waits_for: str  # a rule
    is_due: Callable[[], bool]


def watch(scheduler: Any, dag: Any, starts: Mapping[str, EarlyStart]) -> None:
    """Start a thread that removes each rule's dependency once that is due."""
    jobs = {job.rule.name: job for job in dag.needrun_jobs()}
    waiting = {
        jobs[rule]: (jobs[start.waits_for], start.is_due)
        for rule, start in starts.items()
        if rule in jobs and jobs.get(start.waits_for) in dag._dependencies[jobs[rule]]
    }

    def look() -> None:
        while waiting:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            for job, (awaited, is_due) in list(waiting.items()):
                with suppress(StagewiseError, OSError):  # a file system that does not answer now
                    if dag.finished(awaited) or (awaited in scheduler.running and is_due()):
                        _remove_dependency(scheduler, dag, job, awaited)
                        del waiting[job]

    if waiting:
        threading.Thread(target=look, daemon=True).start()


def _remove_dependency(scheduler: Any, dag: Any, job: Any, awaited: Any) -> None:
    with scheduler._lock:
        if dag.finished(awaited):
            return
        files = dag._dependencies[job].pop(awaited)
        del dag.depending[awaited][job]
        job.input = InputFiles(toclone=[file for file in job.input if file not in files])
        dag._n_until_ready[job] -= 1
        dag.update_ready([job])
    scheduler._open_jobs.release()
