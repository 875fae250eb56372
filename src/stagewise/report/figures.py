"""The report's charts: each metric's curves across the stages, with the values of `evaluations` marked."""

import bisect
import functools
import itertools
import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stagewise.plan.stages import Stage
from stagewise.report import charts
from stagewise.store.attempts import attempts_at
from stagewise.store.folders import StageFolder, Store
from stagewise.store.metrics_table import RAMP, is_setting, read_rows

MAX_CHARTS = 24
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
_SYMBOLS = "◆■▲▼★✚"
_GREYS = ("#566070", "#a9b2c0", "#d6bfa0", "#b9d3c2")
_NEUTRAL = "#566070"
_OF_MEMBERS = {"share": "share of {}", "passes": "passes through {}"}  # of a Mix
_POINTS = 450  # in a curve, over all its stages

Curves = dict[str, list[charts.Point]]
"""The points of each metric."""


@dataclass(frozen=True)
class Figure:
    """One chart on the page."""

    title: str
    series: list[charts.Series]  # for its legend
    svg: str
    restarts: bool


@dataclass(frozen=True)
class _Line:
    """An unforked chain of stages, which is drawn as one curve."""

    label: str
    stages: list[Stage]
    ancestors: list[Stage]  # from its first stage's parent back to the root
    colour: str = ""
    is_background: bool = False  # whether it shares its label and its grey with other variants


def figures(store: Store, variants: Sequence[Sequence[Stage]], background: Mapping[str, str]) -> Iterator[Figure]:
    """A chart for each metric: losses first, and learning rates, ramps and mixtures last.

    `background` holds the variants that are drawn in grey, each with its label.
    """
    if not variants:
        return
    lines = [line for stages in variants for line in _lines(stages)]
    greys = dict(zip(dict.fromkeys(background.values()), itertools.cycle(_GREYS)))
    for number, line in enumerate(lines):
        if label := background.get(line.stages[0].variant):
            lines[number] = replace(line, label=label, colour=greys[label], is_background=True)
        else:
            lines[number] = replace(line, colour=_colour(number))
    series = _series_by_title(store, lines)
    _add_evaluations(store, lines, series)
    restarts = _restarts([store.folder(stage.fingerprint) for stages in variants for stage in stages])
    # Bands fit only the first variant, and are omitted if there are branches, which overlap.
    bands = [] if variants[0][0].branch else _stage_bands(store, variants[0])
    for title in sorted(series, key=lambda name: (is_setting(name), "loss" not in name))[:MAX_CHARTS]:
        legend = [replace(one, colour=_NEUTRAL) if one.symbol and len(lines) > 1 else one for one in series[title]]
        yield Figure(
            title=_caption(title),
            series=list({(one.label, one.symbol): one for one in legend}.values()),
            svg=charts.chart(title, series[title], bands, restarts),
            restarts=bool(restarts),
        )


def _caption(title: str) -> str:
    kind, _, rest = title.partition("/")
    if kind == "lr":
        return "learning rate" + title.removeprefix("lr")
    if kind in _OF_MEMBERS:
        return _OF_MEMBERS[kind].format(rest or "each dataset")
    return title.removeprefix(RAMP)


def _lines(stages: Sequence[Stage]) -> Iterator[_Line]:
    by_name = {stage.name: stage for stage in stages}
    by_branch = defaultdict(list)
    for stage in stages:
        by_branch[stage.branch].append(stage)
    for branch, members in by_branch.items():
        ancestors = []
        parent = members[0].parent_name
        while parent:
            ancestors.append(by_name[parent])
            parent = by_name[parent].parent_name
        yield _Line("/".join(filter(None, [members[0].variant, branch])), members, ancestors)


def _read_metrics(file: Path) -> dict[str, tuple[Sequence[int], Sequence[float]]]:
    """The finite values of each metric in a metrics.csv, with their steps."""
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in read_rows(file.read_bytes() if file.exists() else b""):
        step = int(row.pop("step"))
        for name, text in row.items():
            value = float(text)
            if abs(value) < 1e300:
                steps[name].append(step)
                values[name].append(value)
    return {name: (steps[name], values[name]) for name in steps if name != "epoch"}


class _CurveReader:
    """Reads each file once, as variants share stages and branches their parents."""

    def __init__(self, store: Store) -> None:
        self.metrics = functools.cache(lambda fingerprint: _read_metrics(store.folder(fingerprint).metrics))

    def curves(self, stage: Stage, buckets: int) -> Curves:
        return {name: charts.thinned(*columns, buckets) for name, columns in self.metrics(stage.fingerprint).items()}

    def fork(self, line: _Line, metric: str) -> list[charts.Point]:
        """Return the last point that the line shares with its ancestors' curve, so that the two connect."""
        child, last_step = line.stages[0], math.inf
        for parent in line.ancestors:
            if child.settings.handoff == "none" or child.settings.average:
                break
            if child.parent_step is not None:
                last_step = min(last_step, child.parent_step)
            steps, values = self.metrics(parent.fingerprint).get(metric, ((), ()))
            if count := bisect.bisect_right(steps, last_step):
                return [(steps[count - 1], values[count - 1])]
            child = parent
        return []


def _series_by_title(store: Store, lines: Sequence[_Line]) -> dict[str, list[charts.Series]]:
    """Group curves into charts. With one line, a metric's training and validation curves share a chart."""
    reader = _CurveReader(store)
    series = defaultdict(list)
    for line in lines:
        joined: dict[tuple[str, int], list[charts.Point]] = defaultdict(list)  # by metric and model
        model, buckets = 0, max(20, _POINTS // (8 if line.is_background else 2) // len(line.stages))
        for stage in line.stages:
            if stage.settings.handoff == "none":  # a new model starts a new curve
                model += 1
            for name, points in reader.curves(stage, buckets).items():
                joined[name, model] += points
        for (name, model), points in joined.items():
            if len(lines) > 1:
                start = [] if model else reader.fork(line, name)
                series[name].append(
                    charts.Series(line.label, line.colour, [*start, *points], is_background=line.is_background)
                )
            elif (kind := name.partition("/")[0]) in _OF_MEMBERS and kind != name:
                members = list(dict.fromkeys(other for other, _ in joined if other.startswith(f"{kind}/")))
                series[f"{kind}/"].append(charts.Series(name.partition("/")[2], _colour(members.index(name)), points))
            elif name.startswith("val_"):
                series[name.removeprefix("val_")].append(charts.Series(name, _PALETTE[1], points))
            else:
                series[name].append(charts.Series(name, _PALETTE[0], points, faint=(f"val_{name}", model) in joined))
    return series


def _colour(number: int) -> str:
    return _PALETTE[number % len(_PALETTE)]


def _add_evaluations(store: Store, lines: Sequence[_Line], series: dict[str, list[charts.Series]]) -> None:
    """Add each evaluation's values, with its own symbol, to the chart of that metric's validation if it exists."""
    names = list(dict.fromkeys(name for line in lines for stage in line.stages for name in stage.settings.evaluations))
    for line in lines:
        for (name, metric), points in _evaluated_points(store, line).items():
            title = f"val_{metric}" if f"val_{metric}" in series else metric
            colour = line.colour if len(lines) > 1 else _colour(2 + names.index(name))
            symbol = _SYMBOLS[names.index(name) % len(_SYMBOLS)]
            series.setdefault(title, []).append(charts.Series(name, colour, sorted(points), symbol=symbol))


def _evaluated_points(store: Store, line: _Line) -> dict[tuple[str, str], list[charts.Point]]:
    """Return the points of `evaluations`, by evaluation and metric."""
    points = defaultdict(list)
    for stage in line.stages:
        for request in stage.evaluation_requests.values():
            file = store.folder(stage.fingerprint).further_evaluation(stage, request)
            stored = json.loads(file.read_bytes()) if file.exists() else {"metrics": {}}
            for metric, value in stored["metrics"].items():
                if value is not None and metric != "epoch":
                    points[request.name, metric.removeprefix("val_").removeprefix("test_")].append(
                        (stored["step"], value)
                    )
    return points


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
