"""Passes a stop signal that only Snakemake got on to the stages it is training."""

import signal
from contextlib import suppress
from types import FrameType

import psutil

from stagewise.workflow.files import ROOT


def forward_stop_signals() -> None:
    """Snakemake alone would wait for its running jobs, which for a stage may be weeks."""
    script = str(ROOT / "scripts" / "train.py")
    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def forward(number: int, frame: FrameType | None) -> None:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if script in child.cmdline():
                    child.terminate()
        if callable(handler := previous[signal.Signals(number)]):
            handler(number, frame)

    with suppress(ValueError):  # Snakemake's API may run the workflow in a thread, which gets no signals
        for number in previous:
            signal.signal(number, forward)
