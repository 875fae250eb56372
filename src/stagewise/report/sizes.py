"""The nodes of a stage over time, and what each change has cost."""

import time
from collections.abc import Sequence
from typing import Any

from stagewise.store.attempts import Attempt, seconds_lost
from stagewise.terminal import duration_text

_SHOWN = 6


def size_rows(attempts: Sequence[Attempt]) -> list[dict[str, Any]]:
    """A row for each attempt that made a step on a range of nodes. `began` is a Unix time."""
    trained = [attempt for attempt in attempts if attempt.nodes and attempt.step is not None]
    return [
        {
            "nodes": attempt.nodes,
            "from_step": attempt.first_step,
            "began": attempt.began,
            "seconds": attempt.seconds,
            "seconds_lost": seconds_lost(before, attempt) if before else None,
        }
        for before, attempt in zip([None, *trained], trained, strict=False)
    ]


def clock_text(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def sizes_text(rows: Sequence[dict[str, Any]]) -> str:
    """The latest sizes, a line for each."""
    lost = sum(row["seconds_lost"] or 0 for row in rows)
    lines = [f"has lost {duration_text(lost)} to {len(rows) - 1} change(s) of its nodes:"]
    for row in rows[-_SHOWN:]:
        cost = "" if row["seconds_lost"] is None else f", {duration_text(row['seconds_lost'])} lost"
        lines.append(f"  {clock_text(row['began'])}  {row['nodes']} node(s) from step {row['from_step']:,}{cost}")
    return "\n".join(lines)
