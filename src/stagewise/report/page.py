"""report.html: one file that needs no network and runs no script."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from stagewise import secret_values
from stagewise.config.stage_configs import EVALUATION
from stagewise.plan.stages import Plan, Stage
from stagewise.report import dag_picture
from stagewise.report.changes import changes_from_parent, value_text
from stagewise.report.figures import figures
from stagewise.report.leaderboard import LeaderboardRow, leaderboard
from stagewise.report.score_charts import score_figures
from stagewise.report.sizes import clock_text
from stagewise.report.status import (
    RunStatus,
    StageStatus,
    TaskStatus,
    TreeRow,
    history_text,
    metrics_text,
    tree_rows,
    usage_text,
)
from stagewise.report.summary import Row, columns_of, metric_columns, summary_rows, summary_text
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.store.links import REPORT_BASIS, link_report, report_basis, report_folder
from stagewise.terminal import duration_text

MAX_VARIANTS = 10
MAX_JOBS = 150
MAX_LEADERS = 100  # in the leaderboard, and as curves
_COLOURED_LEADERS = 5


@dataclass(frozen=True)
class _StageDetails:
    """One row of the table of stages."""

    row: TreeRow
    status: StageStatus
    changes: list[str]
    init: dict[str, Any]  # the contents of init.json
    texts: list[dict[str, str]]  # those that its objective has returned in validation


def write_report(store: Store, plan: Plan, folder: Path | None = None) -> None:
    """Write report.html and summary.csv, by default into the plan's report folder, and link them."""
    folder = folder or report_folder(store, plan)
    run_status, basis = RunStatus(store, plan), report_basis(store, plan)
    statuses = {stage.key: run_status.of(stage) for stage in plan.stages}
    rows = summary_rows(run_status, statuses)
    variants = [stages for stages in plan.variants().values() if stages[0].curriculum]
    leaders = leaderboard(plan)
    order = {variant: number for number, row in enumerate(leaders) for variant in row.variants}
    variants.sort(key=lambda stages: order.get(stages[0].variant, len(order)))
    shown = [stage for stages in variants[:MAX_VARIANTS] for stage in stages]
    distinct = {stage.fingerprint: statuses[stage.key] for stage in plan.stages}.values()
    leaves = _leaves(shown, statuses)
    # Tasks, and evaluations at earlier steps, have tables of their own.
    task_names = {task.name for task in plan.tasks}
    stage_rows = [row for row in rows if row["stage"] not in task_names]
    of_steps = {EVALUATION + label for stage in plan.stages for label in _labels_of_steps(stage)}
    with_history: dict[str, StageStatus | TaskStatus] = {stage.key: statuses[stage.key] for stage in shown}
    with_history.update({task.key: run_status.of_task(task) for task in plan.tasks})
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        clock=clock_text, duration=duration_text, metrics=metrics_text, usage=usage_text, value=value_text
    )
    page = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        name=plan.name,
        variants=len(variants),
        limits={
            "variants": MAX_VARIANTS,
            "leaders": MAX_LEADERS,
            "jobs": MAX_JOBS if len(run_status.jobs) > MAX_JOBS else 0,
        },
        seconds=sum(status.seconds for status in distinct),
        gpu_hours=sum(status.gpu_hours for status in distinct),
        rows=stage_rows,
        columns=[column for column in columns_of(stage_rows) if column.partition("/")[0] not in of_steps],
        tasks=[(task.key, run_status.of_task(task)) for task in plan.tasks],
        leaves=leaves,
        leaf_rows=[name for name in columns_of(list(leaves.values())) if name.partition("/")[0] not in of_steps],
        evaluated_steps=[
            (stage.key, stage.evaluation_requests[label], metrics)
            for stage in shown
            for label in _labels_of_steps(stage)
            if (metrics := statuses[stage.key].evaluations.get(label))
        ],
        input_changes=[(key, phrase) for key, status in with_history.items() for phrase in history_text(status)],
        leaders=leaders[:MAX_LEADERS],
        rankings=plan.rankings,
        score_charts=list(score_figures(plan.rankings)),
        charts=list(figures(store, variants[: MAX_LEADERS if leaders else MAX_VARIANTS], _background(leaders))),
        stages=list(_details(store, plan, shown, statuses)),
        has_tokens=any(usage_text(statuses[stage.key]) for stage in shown),
        dag=dag_picture.svg(run_status, MAX_JOBS),
    )
    atomic.write_text(folder / "summary.csv", summary_text(rows))
    atomic.write_text(folder / "report.html", page)
    atomic.write_text(folder / REPORT_BASIS, basis)
    link_report(store, plan, folder)


def _background(leaders: list[LeaderboardRow]) -> dict[str, str]:
    """By variant whose curve is grey, its label. Only the leading variants that were not dropped have colours."""
    labels = {variant: row.outcome for row in leaders for variant in row.variants}
    leading = [variant for variant, outcome in labels.items() if not outcome.startswith(("dropped", "diverged"))]
    return {variant: label for variant, label in labels.items() if variant not in leading[:_COLOURED_LEADERS]}


def _labels_of_steps(stage: Stage) -> list[str]:
    return [label for label, request in stage.evaluation_requests.items() if request.step is not None]


def _leaves(stages: list[Stage], statuses: Mapping[str, StageStatus]) -> dict[str, Row]:
    """Return the columns that compare the leaf stages, by key; empty unless there are branches."""
    leaves = {stage.key: statuses[stage.key] for stage in stages if stage.last and stage.branch}
    columns = {
        key: {"from": status.parent, "step": status.step, **metric_columns(status)} for key, status in leaves.items()
    }
    return columns if len(columns) > 1 else {}


def _details(
    store: Store, plan: Plan, stages: list[Stage], statuses: Mapping[str, StageStatus]
) -> Iterator[_StageDetails]:
    for row in tree_rows(stages):
        changes = [change.replace(" -> ", " → ") for change in changes_from_parent(row.stage, plan)]
        file = store.folder(row.stage.fingerprint).load_reports
        yield _StageDetails(
            row,
            statuses[row.stage.key],
            changes,
            json.loads(secret_values.hide(file.read_text(encoding="utf-8"))) if file.exists() else {},
            _texts(store.folder(row.stage.fingerprint).evaluation(row.stage, "validation")),
        )


def _texts(file: Path) -> list[dict[str, str]]:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return "\n".join(map(shown, value))
        if isinstance(value, dict) and "role" in value:
            return f"{value['role']}: {value.get('content')}"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    entries = json.loads(file.read_bytes()).get("texts", []) if file.exists() else []
    rows = [entry if isinstance(entry, dict) else {"text": entry} for entry in entries]
    return [{name: shown(value) for name, value in row.items()} for row in rows]
