"""summary.csv: a row for each stage and task of each variant, and the mean and spread over seeds."""

import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stagewise.config.stage_configs import EVALUATION
from stagewise.plan.stages import Stage
from stagewise.plan.tasks import Task
from stagewise.report.status import RunStatus, StageStatus, tree_rows
from stagewise.store.metrics_table import as_text

Row = dict[str, Any]
SEED = "seed"


def summary_rows(run_status: RunStatus, statuses: Mapping[str, StageStatus]) -> list[Row]:
    """Return the rows for stages in tree order, tasks, and statistics over seeds. `statuses` is by stage key."""
    plan = run_status.plan
    swept = dict.fromkeys(key for stage in plan.stages for key in stage.values)
    has_branches = any(stage.branch for stage in plan.stages)
    drawn = {variant: one.values for ranking in plan.rankings for one in ranking.standings for variant in one.variants}
    drawn_keys = [key for key in next(iter(drawn.values()), {}) if key not in swept]
    rows = []
    over_seeds: dict[tuple[Any, ...], dict[str, Row]] = defaultdict(dict)  # by all other labels, each result's metrics

    def add(result: Stage | Task, columns: Row, metrics: Row) -> None:
        labels = {"stage": result.name, **{_column_for(key): result.values.get(key) for key in swept}}
        labels.update({_column_for(key): _label(drawn.get(result.variant, {}).get(key)) for key in drawn_keys})
        rows.append({**labels, **columns, **metrics})
        if SEED in result.values and metrics:
            # By fingerprint, so that a result which several seeds share is counted once.
            over_seeds[tuple({**labels, SEED: None}.items())][result.fingerprint] = metrics

    for stage, _, _ in tree_rows(plan.stages):
        status = statuses[stage.key]
        parent = {"from": status.parent} if has_branches else {}
        add(stage, {**parent, "state": status.state, "step": status.step}, metric_columns(status))
    for task in plan.tasks:
        task_status = run_status.of_task(task)
        add(task, {"state": task_status.state}, {f"task/{name}": value for name, value in task_status.metrics.items()})
    for group, members in over_seeds.items():
        if len(members) > 1:
            rows += _statistics(dict(group), list(members.values()))
    return rows


def metric_columns(status: StageStatus) -> Row:
    """All of a stage's evaluations, as validation/loss or evaluation-noisy/loss."""
    further = {EVALUATION + label: metrics for label, metrics in status.evaluations.items()}
    return {
        f"{evaluation}/{name.removeprefix('val_')}": value
        for evaluation, metrics in {"validation": status.validation, "test": status.test, **further}.items()
        for name, value in metrics.items()
    }


def _label(value: object) -> str | None:
    return None if value is None else str(value)


def _column_for(swept_key: str) -> str:
    """Return the column name for a swept key, avoiding the names of the table's own columns."""
    return f"{swept_key}=" if swept_key in ("stage", "from", "state", "step") else swept_key


def _statistics(labels: Row, members: Sequence[Row]) -> Iterator[Row]:
    columns: dict[str, list[Any]] = {name: [member.get(name) for member in members] for name in members[0]}
    for word, statistic in (("mean", statistics.fmean), ("std", statistics.stdev)):
        values = {name: None if None in column else statistic(column) for name, column in columns.items()}
        yield {**labels, SEED: word, "state": f"{len(members)} seeds", "step": None, **values}


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def summary_text(rows: Sequence[Row]) -> str:
    """Return the rows as CSV, escaping text that a spreadsheet would read as a formula."""
    text, columns = io.StringIO(), columns_of(rows)
    writer = csv.writer(text, lineterminator="\n")
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    for cells in lines:
        writer.writerow(
            as_text(cell) if isinstance(cell, str) and not re.fullmatch(r"-[\d.e-]+", cell) else cell for cell in cells
        )
    return text.getvalue()
