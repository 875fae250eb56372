"""The errors that reach users as a sentence, without a traceback."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

FORCING_FLAGS = "STAGEWISE_FORCING_FLAGS"
"""The variable that tells jobs which of the run's flags would restart its stages if the command were repeated."""


class StagewiseError(Exception):
    """A problem that the user can fix. The message says where, what, and what to do."""


class ConfigError(StagewiseError):
    """A mistake in the config."""


class Diverged(StagewiseError):
    """The loss or the weights are no longer finite."""


class InexactResume(StagewiseError):
    """A resume would not match an uninterrupted run. `stagewise keep` lets the stage continue anyway."""


@contextmanager
def needs_extra(purpose: str, extra: str) -> Iterator[None]:
    """Context that turns the failed import of an optional dependency into advice to install `extra`."""
    try:
        yield
    except ImportError as error:
        raise StagewiseError(f"{purpose} needs {error.name}. In your clone, run: pip install '.[{extra}]'") from None


def how_to_continue() -> str:
    """Return a clause that tells the user how to continue this run."""
    flags = os.environ.get(FORCING_FLAGS)
    return f"run snakemake again without {flags}" if flags else "run the same command again"


def did_you_mean(word: object, choices: Iterable[object], cutoff: float = 0.6) -> str:
    """A sentence that names the closest choice, with a leading space; empty if none is close."""
    close = difflib.get_close_matches(str(word), [str(choice) for choice in choices], n=1, cutoff=cutoff)
    return f' Did you mean "{close[0]}"?' if close else ""


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def printable(line: str) -> str:
    """Replace each control character with a question mark, so that a terminal takes no commands from the line."""
    return "".join(char if char.isprintable() else "?" for char in line)


@contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Context that prefixes errors with `subject`."""
    try:
        yield
    except StagewiseError as error:
        raise StagewiseError(f"{subject} {error}") from None
