"""report.html: one file that needs no network and runs no script."""

import functools
import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from stagewise.plan.stages import Plan, Stage
from stagewise.report import charts, dag
from stagewise.report.changes import own_changes
from stagewise.report.status import RunStatus, StageStatus, metrics_text
from stagewise.report.summary import columns_of, summary_rows, summary_text
from stagewise.store import atomic
from stagewise.store.attempts import attempts_at
from stagewise.store.folders import StageFolder
from stagewise.store.links import REPORT_BASIS, link_report, report_basis, report_folder
from stagewise.store.metrics_table import read_rows
from stagewise.terminal import duration_text

MAX_VARIANTS, MAX_CHARTS, MAX_JOBS = 10, 24, 150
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


def write_report(plan: Plan, folder: Path | None = None) -> None:
    folder, run_status = folder or report_folder(plan), RunStatus(plan)
    basis = report_basis(plan)
    statuses = [run_status.of(stage) for stage in plan.stages]
    rows = summary_rows(plan.stages, statuses)
    variants = [stages for stages in plan.variants().values() if stages[0].curriculum]
    shown = {stage.key for stages in variants[:MAX_VARIANTS] for stage in stages}
    once = {stage.fingerprint: status for stage, status in zip(plan.stages, statuses, strict=True)}.values()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(duration=duration_text, metrics=metrics_text)
    page = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        name=plan.name,
        variants=len(variants),
        limits={"variants": MAX_VARIANTS, "jobs": MAX_JOBS * (len(run_status.jobs) > MAX_JOBS)},
        seconds=sum(status.seconds for status in once),
        gpu_hours=sum(status.gpu_hours for status in once),
        rows=rows,
        columns=columns_of(rows),
        charts=list(curves(variants[:MAX_VARIANTS])),
        stages=list(_details(plan, statuses, shown)),
        dag=dag.svg(run_status, MAX_JOBS),
    )
    atomic.write_text(folder / "summary.csv", summary_text(rows))
    atomic.write_text(folder / "report.html", page)
    atomic.write_text(folder / REPORT_BASIS, basis)
    link_report(plan, folder)


def _details(plan: Plan, statuses: Sequence[StageStatus], shown: set[str]) -> Iterator[dict[str, Any]]:
    by_fingerprint = {stage.fingerprint: stage for stage in plan.stages}
    for stage, status in zip(plan.stages, statuses, strict=True):
        if stage.key in shown:
            file = StageFolder(stage.fingerprint).load_reports
            changes = own_changes(stage, by_fingerprint.get(stage.parent or ""))
            init = json.loads(file.read_bytes()) if file.exists() else {}
            yield {
                "key": stage.key,
                "status": status,
                "changes": [c.replace(" -> ", " → ") for c in changes],
                "init": init,
            }


def _read_curves(fingerprint: str, buckets: int) -> dict[str, list[charts.Point]]:
    file = StageFolder(fingerprint).metrics
    columns: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
    for row in read_rows(file.read_bytes() if file.exists() else b""):
        step = int(row.pop("step"))
        for name, text in row.items():
            if abs(value := float(text)) < 1e300:
                columns[name][0].append(step)
                columns[name][1].append(value)
    return {name: charts.thinned(*column, buckets) for name, column in columns.items() if name != "epoch"}


def curves(variants: Sequence[Sequence[Stage]]) -> Iterator[dict[str, Any]]:
    """One run shows a metric's training and validation curves together; a sweep, its variants."""
    read, grouped = functools.cache(_read_curves), defaultdict(list)
    for number, stages in enumerate(variants):
        joined: dict[tuple[str, int], list[Any]] = defaultdict(list)
        model = 0
        for stage in stages:
            model += stage.settings.handoff == "none"  # no line leads from one model to another
            for name, points in read(stage.fingerprint, max(20, _POINTS // 2 // len(stages))).items():
                joined[name, model] += points
        for (name, model), points in joined.items():
            if len(variants) > 1:
                grouped[name].append(charts.Series(stages[0].variant, _PALETTE[number], points))
            else:
                is_validation, title = name.startswith("val_"), name.removeprefix("val_")
                faint = not is_validation and (f"val_{name}", model) in joined
                grouped[title].append(charts.Series(name, _PALETTE[is_validation], points, faint))
    folders = [StageFolder(stage.fingerprint) for stages in variants for stage in stages]
    restarts = {
        attempt.first_step or 0
        for folder in folders
        for attempt in attempts_at(folder)
        if attempt.number > 1 and attempt.step
    }
    # Stages may end at other steps in other variants; those of the first are drawn.
    records = [(stage.name, StageFolder(stage.fingerprint).record()) for stage in variants[0]]
    ends = [(name, record.reached or record.step or 0) for name, record in records if record.step]
    bands = [(name, start, end) for (name, end), (_, start) in zip(ends, [("", 0), *ends], strict=False) if end > start]
    for title in sorted(grouped, key=lambda name: (name.partition("/")[0] == "lr", "loss" not in name))[:MAX_CHARTS]:
        svg = charts.chart(title, grouped[title], bands, sorted(restarts))
        shown = "learning rate" + title[2:] if title.partition("/")[0] == "lr" else title
        yield {
            "title": shown,
            "series": list({one.label: one for one in grouped[title]}.values()),
            "svg": svg,
            "restarts": bool(restarts),
        }
