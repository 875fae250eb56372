"""The errors that reach users as a sentence, without a traceback."""

import difflib
from collections.abc import Iterable


class StagewiseError(Exception):
    """A problem that the user can fix. The message says where, what, and what to do."""


class ConfigError(StagewiseError):
    """A mistake in the config."""


def did_you_mean(word: object, choices: Iterable[object]) -> str:
    """A sentence that names the closest choice, with a leading space; empty if none is close."""
    close = difflib.get_close_matches(str(word), [str(choice) for choice in choices], n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
