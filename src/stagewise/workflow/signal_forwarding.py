"""Forwards Snakemake's SIGTERM and SIGINT to its running training jobs and tasks."""

import signal
from contextlib import suppress
from types import FrameType

import psutil

from stagewise.workflow.files import JOB_SCRIPT


def forward_stop_signals() -> None:
    """Stop the jobs when Snakemake is asked to stop. By default it waits for them, which may take weeks."""
    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def forward(number: int, frame: FrameType | None) -> None:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                _stop(child)
        if callable(handler := previous[signal.Signals(number)]):
            handler(number, frame)

    with suppress(ValueError):  # Snakemake's API may run the workflow in a thread, which gets no signals
        for number in previous:
            signal.signal(number, forward)


def _stop(process: psutil.Process) -> None:
    words = set(process.cmdline())
    if {JOB_SCRIPT, "--kind=train"} <= words:  # it passes the signal on to its ranks
        process.terminate()
    elif {JOB_SCRIPT, "--kind=task"} <= words:
        started = process.children(recursive=True)
        process.terminate()  # first, so that it cannot mistake a killed command for a finished one
        for child in started:
            with suppress(psutil.Error):
                child.terminate()
