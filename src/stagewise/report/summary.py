"""summary.csv: a row for each stage of each variant, and the mean and spread over seeds."""

import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from stagewise.plan.stages import Stage
from stagewise.report.status import StageStatus
from stagewise.store.metrics_table import as_text

Row = dict[str, Any]
SEED = "seed"


def summary_rows(stages: Sequence[Stage], statuses: Sequence[StageStatus]) -> list[Row]:
    swept = dict.fromkeys(key for stage in stages for key in stage.values)
    rows = []
    over_seeds: dict[tuple[Any, ...], list[Row]] = defaultdict(list)  # by all other labels, each seed's metrics
    for stage, status in zip(stages, statuses, strict=True):
        labels = {"stage": stage.name, **{_column_for(key): stage.values.get(key) for key in swept}}
        metrics = {
            f"{split}/{name.removeprefix('val_')}": value
            for split, values in (("validation", status.validation), ("test", status.test))
            for name, value in values.items()
        }
        rows.append({**labels, "state": status.state, "step": status.step, **metrics})
        if SEED in stage.values and metrics:
            over_seeds[tuple({**labels, SEED: None}.items())].append(metrics)
    for group, members in over_seeds.items():
        if len(members) > 1:
            rows += _statistics(dict(group), members)
    return rows


def _column_for(swept_key: str) -> str:
    """A swept key's column, which keeps apart from the table's own."""
    return f"{swept_key}=" if swept_key in ("stage", "state", "step") else swept_key


def _statistics(labels: Row, members: Sequence[Row]) -> Iterator[Row]:
    columns: dict[str, list[Any]] = {name: [member.get(name) for member in members] for name in members[0]}
    for word, statistic in (("mean", statistics.fmean), ("std", statistics.stdev)):
        values = {name: None if None in column else statistic(column) for name, column in columns.items()}
        yield {**labels, SEED: word, "state": f"{len(members)} seeds", "step": None, **values}


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def summary_text(rows: Sequence[Row]) -> str:
    """The rows as CSV. Text that is no negative number is kept from being read as a formula."""
    text, columns = io.StringIO(), columns_of(rows)
    writer = csv.writer(text, lineterminator="\n")
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    for cells in lines:
        writer.writerow(
            as_text(cell) if isinstance(cell, str) and not re.fullmatch(r"-[\d.e-]+", cell) else cell for cell in cells
        )
    return text.getvalue()
