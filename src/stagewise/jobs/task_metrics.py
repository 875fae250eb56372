"""Finds a task's metrics: the numbers that its function returns, or that stand in its metrics.json."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.store import atomic

FILE_NAME = "metrics.json"
MAX_METRICS = 1000


def collect_metrics(out: Path, returned: object) -> dict[str, float | None]:
    """The numbers of both, with None for one that is not finite. Returned ones also get the file, if there is none."""
    file = out / FILE_NAME
    try:
        written = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise StagewiseError(f'{file} is no JSON ({error}). Write something like {{"accuracy": 0.9}}.') from None
    if isinstance(written, dict) and isinstance(written.get("metrics"), dict):  # the form of validation.json
        written = written["metrics"]
    metrics = {**dict(_numbers(written, "")), **dict(_numbers(returned, ""))}
    if len(metrics) > MAX_METRICS:
        raise StagewiseError(
            f"The task gives more than the limit of {MAX_METRICS:,} metrics. Put those in another file."
        )
    if metrics and not file.exists():
        atomic.write_text(file, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
    return metrics


def _numbers(value: object, name: str) -> Iterator[tuple[str, float | None]]:
    """Those within mappings are named by their keys, joined by slashes. A number alone is named `value`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(item, f"{name}/{key}" if name else str(key))
        return
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:  # of NumPy or torch
        value = value.item()
    if isinstance(value, int | float):
        yield name or "value", float(value) if math.isfinite(value) else None
