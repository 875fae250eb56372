"""summary.csv: a row for each stage of each variant, and the mean and spread over seeds."""

import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stagewise.plan.stages import Stage
from stagewise.report.status import StageStatus
from stagewise.store.metrics_table import as_text

Row = dict[str, Any]
SEED = "seed"


def summary_rows(stages: Sequence[Stage], statuses: Sequence[StageStatus]) -> list[Row]:
    rows, by_seed = [], defaultdict(list)
    keys = dict.fromkeys(key for stage in stages for key in stage.values)
    for stage, status in zip(stages, statuses, strict=True):
        metrics = {
            f"{split}/{name.removeprefix('val_')}": value
            for split in ("validation", "test")
            for name, value in getattr(status, split).items()
        }
        # A swept key keeps apart from the table's own columns.
        labels = {
            "stage": stage.name,
            **{key + "=" * (key in ("stage", "state", "step")): stage.values.get(key) for key in keys},
        }
        rows.append({**labels, "state": status.state, "step": status.step, **metrics})
        if SEED in stage.values and metrics:
            by_seed[tuple({**labels, SEED: None}.items())].append(metrics)
    for group, members in ((dict(group), members) for group, members in by_seed.items() if len(members) > 1):
        columns: dict[str, list[Any]] = {name: [member.get(name) for member in members] for name in members[0]}
        for word, statistic in (("mean", statistics.fmean), ("std", statistics.stdev)):
            values = {name: None if None in column else statistic(column) for name, column in columns.items()}
            rows.append({**group, SEED: word, "state": f"{len(members)} seeds", "step": None, **values})
    return rows


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def summary_text(rows: Sequence[Row]) -> str:
    text, columns = io.StringIO(), columns_of(rows)
    writer = csv.writer(text, lineterminator="\n")
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    for cells in lines:
        writer.writerow(
            as_text(cell) if isinstance(cell, str) and not re.fullmatch(r"-[\d.e-]+", cell) else cell for cell in cells
        )
    return text.getvalue()
