"""Passes a stop signal that only Snakemake got on to the stages it is training."""

import signal
from contextlib import suppress
from types import FrameType

import psutil

from stagewise.workflow.files import JOB_SCRIPT


def forward_stop_signals() -> None:
    """Ask the training jobs to stop when Snakemake is. It alone would wait for them, which may be weeks."""
    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def forward(number: int, frame: FrameType | None) -> None:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if {JOB_SCRIPT, "--kind=train"} <= set(child.cmdline()):
                    child.terminate()
        if callable(handler := previous[signal.Signals(number)]):
            handler(number, frame)

    with suppress(ValueError):  # Snakemake's API may run the workflow in a thread, which gets no signals
        for number in previous:
            signal.signal(number, forward)
