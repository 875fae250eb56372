"""report.html: one file that needs no network and runs no script."""

import functools
import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from stagewise.plan.stages import Plan, Stage
from stagewise.report import charts, dag
from stagewise.report.changes import changes_from_parent
from stagewise.report.status import RunStatus, StageStatus, metrics_text
from stagewise.report.summary import columns_of, summary_rows, summary_text
from stagewise.store import atomic
from stagewise.store.attempts import attempts_at
from stagewise.store.folders import StageFolder, Store
from stagewise.store.links import REPORT_BASIS, link_report, report_basis, report_folder
from stagewise.store.metrics_table import read_rows
from stagewise.terminal import duration_text

MAX_VARIANTS = 10
MAX_CHARTS = 24
MAX_JOBS = 150
_PALETTE = (
    "#2563c9",
    "#e0691b",
    "#2b8a4b",
    "#c9362c",
    "#7c4dc4",
    "#8a5a3c",
    "#d0509c",
    "#5b6472",
    "#9a9a14",
    "#1597ad",
)
_POINTS = 450  # in a curve, over all its stages


@dataclass(frozen=True)
class Figure:
    """One chart on the page."""

    title: str
    series: list[charts.Series]  # for its legend
    svg: str
    restarts: bool


@dataclass(frozen=True)
class _StageDetails:
    key: str
    status: StageStatus
    changes: list[str]
    init: dict[str, Any]  # the contents of init.json


def write_report(store: Store, plan: Plan, folder: Path | None = None) -> None:
    """Write report.html and summary.csv, by default into the plan's report folder, and link them."""
    folder = folder or report_folder(store, plan)
    run_status, basis = RunStatus(store, plan), report_basis(store, plan)
    statuses = [run_status.of(stage) for stage in plan.stages]
    rows = summary_rows(plan.stages, statuses)
    variants = [stages for stages in plan.variants().values() if stages[0].curriculum]
    shown = {stage.key for stages in variants[:MAX_VARIANTS] for stage in stages}
    distinct = {stage.fingerprint: status for stage, status in zip(plan.stages, statuses, strict=True)}.values()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(duration=duration_text, metrics=metrics_text)
    page = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        name=plan.name,
        variants=len(variants),
        limits={"variants": MAX_VARIANTS, "jobs": MAX_JOBS if len(run_status.jobs) > MAX_JOBS else 0},
        seconds=sum(status.seconds for status in distinct),
        gpu_hours=sum(status.gpu_hours for status in distinct),
        rows=rows,
        columns=columns_of(rows),
        charts=list(figures(store, variants[:MAX_VARIANTS])),
        stages=list(_details(store, plan, statuses, shown)),
        dag=dag.svg(run_status, MAX_JOBS),
    )
    atomic.write_text(folder / "summary.csv", summary_text(rows))
    atomic.write_text(folder / "report.html", page)
    atomic.write_text(folder / REPORT_BASIS, basis)
    link_report(store, plan, folder)


def _details(store: Store, plan: Plan, statuses: Sequence[StageStatus], shown: set[str]) -> Iterator[_StageDetails]:
    by_fingerprint = {stage.fingerprint: stage for stage in plan.stages}
    for stage, status in zip(plan.stages, statuses, strict=True):
        if stage.key in shown:
            changes = changes_from_parent(stage, by_fingerprint.get(stage.parent or ""))
            file = store.folder(stage.fingerprint).load_reports
            init = json.loads(file.read_bytes()) if file.exists() else {}
            yield _StageDetails(stage.key, status, [change.replace(" -> ", " → ") for change in changes], init)


def _read_curves(file: Path, buckets: int) -> dict[str, list[charts.Point]]:
    """The finite values of each metric in a metrics.csv, thinned."""
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in read_rows(file.read_bytes() if file.exists() else b""):
        step = int(row.pop("step"))
        for name, text in row.items():
            value = float(text)
            if abs(value) < 1e300:
                steps[name].append(step)
                values[name].append(value)
    return {name: charts.thinned(steps[name], values[name], buckets) for name in steps if name != "epoch"}


def figures(store: Store, variants: Sequence[Sequence[Stage]]) -> Iterator[Figure]:
    """A chart for each metric: losses first, and learning rates last."""
    series = _series_by_title(store, variants)
    restarts = _restarts([store.folder(stage.fingerprint) for stages in variants for stage in stages])
    bands = _stage_bands(store, variants[0])  # stages may end at other steps in other variants
    for title in sorted(series, key=lambda name: (_is_learning_rate(name), "loss" not in name))[:MAX_CHARTS]:
        yield Figure(
            title="learning rate" + title.removeprefix("lr") if _is_learning_rate(title) else title,
            series=list({one.label: one for one in series[title]}.values()),
            svg=charts.chart(title, series[title], bands, restarts),
            restarts=bool(restarts),
        )


def _is_learning_rate(name: str) -> bool:
    return name.partition("/")[0] == "lr"


def _series_by_title(store: Store, variants: Sequence[Sequence[Stage]]) -> dict[str, list[charts.Series]]:
    """One run shows a metric's training and validation curves together; a sweep, its variants."""
    read_curves = functools.cache(_read_curves)  # variants share stages
    series = defaultdict(list)
    for number, stages in enumerate(variants):
        joined: dict[tuple[str, int], list[charts.Point]] = defaultdict(list)  # by metric and model
        model, buckets = 0, max(20, _POINTS // 2 // len(stages))
        for stage in stages:
            if stage.settings.handoff == "none":  # no line leads from one model to another
                model += 1
            for name, points in read_curves(store.folder(stage.fingerprint).metrics, buckets).items():
                joined[name, model] += points
        for (name, model), points in joined.items():
            if len(variants) > 1:
                series[name].append(charts.Series(stages[0].variant, _PALETTE[number], points))
            elif name.startswith("val_"):
                series[name.removeprefix("val_")].append(charts.Series(name, _PALETTE[1], points))
            else:
                series[name].append(charts.Series(name, _PALETTE[0], points, faint=(f"val_{name}", model) in joined))
    return series


def _restarts(folders: Sequence[StageFolder]) -> list[int]:
    """The steps at which later attempts began."""
    attempts = [attempt for folder in folders for attempt in attempts_at(folder)]
    return sorted({attempt.first_step or 0 for attempt in attempts if attempt.number > 1 and attempt.step})


def _stage_bands(store: Store, stages: Sequence[Stage]) -> list[charts.Band]:
    bands, start = [], 0
    for stage in stages:
        record = store.folder(stage.fingerprint).record()
        if record.step:
            end = record.reached or record.step
            if end > start:
                bands.append(charts.Band(stage.name, start, end))
            start = end
    return bands
