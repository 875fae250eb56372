"""A job's terminal output: labelled log lines, progress, and the cause of a failure."""

import bdb
import logging
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stagewise import secret_values
from stagewise.errors import StagewiseError

ERROR = "Error: "
SECONDS_BETWEEN_LINES = 10
_LIBRARY_PATHS = (
    str(Path(__file__).parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    "<",
)

log = logging.getLogger("stagewise")


class LabelFormatter(logging.Formatter):
    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label

    def format(self, record: logging.LogRecord) -> str:
        level = {logging.WARNING: "Warning: ", logging.ERROR: ERROR}.get(record.levelno, "")
        return f"[{self.label}] {level}{secret_values.hide(record.getMessage())}"


def start_logging(label: str, level: int = logging.INFO) -> None:
    """Send the library's log to stderr, with the label before each line."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LabelFormatter(label))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level)


@contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that adds bytes to the progress, which is a bar in a terminal and log lines elsewhere."""
    if sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(desc=label, total=total_bytes or None, unit="B", unit_scale=True, delay=1, leave=False) as bar:
            yield bar.update
        return
    total = f" of {size_text(total_bytes)}" if total_bytes else ""
    done = 0
    shown = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            log.info("%s: %s%s", label, size_text(done), total)

    yield advance


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    if hours:
        return f"{hours}h {minutes:02d}m"
    if minutes:
        return f"{minutes}m {rest:02d}s"
    return f"{rest}s"


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Log an exception's cause and exit with 1. Unexpected errors also get a traceback, from the user's code on."""
    try:
        yield
    except StagewiseError as error:
        log.error("%s", error)
        sys.exit(1)
    except bdb.BdbQuit:
        log.error("A job has no terminal for breakpoint(). To get a prompt, use: stagewise run STAGE")
        sys.exit(1)
    except Exception as error:
        print(users_traceback(error), end="", file=sys.stderr)
        log.error("%s", cause_of(error))
        sys.exit(1)


def users_traceback(error: BaseException) -> str:
    """Return the traceback from the first frame in the user's code, or all of it if there is no such frame."""
    frames = error.__traceback__
    while frames and _is_library_code(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    return secret_values.hide("".join(traceback.format_exception(type(error), error, frames or error.__traceback__)))


def cause_of(error: BaseException) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    # An error from a loader's worker contains that worker's traceback, so the cause is its last line.
    return lines[-1] if "DataLoader worker process" in lines[0] else f"{type(error).__name__}: {lines[0]}"


def _is_library_code(file: str) -> bool:
    return file.startswith(_LIBRARY_PATHS)
