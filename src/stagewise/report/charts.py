"""Curves on one step axis, as SVG whose size does not grow with the number of steps."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import NamedTuple

from stagewise.report.changes import value_text

WIDTH = 540
HEIGHT = 270
# The margins around the plot
LEFT = 54
RIGHT = 14
TOP = 22
BOTTOM = 26
GRID = "#e6e8ec"
TEXT = "#566070"
_MARK = "#b07c0a"

Point = tuple[int, float]  # a step and a value


class Band(NamedTuple):
    """A stage's range on the step axis."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Series:
    """One line in a chart."""

    label: str
    colour: str
    points: Sequence[Point]
    faint: bool = False
    symbol: str = ""  # an evaluation's marker, drawn at each point; the line is then dashed
    is_background: bool = False  # drawn thin and first, and cut off where it would dwarf the others


def thinned(steps: Sequence[int], values: Sequence[float], buckets: int) -> list[Point]:
    """Downsample a curve to the lowest and highest value of each bucket, so that spikes stay visible."""
    size = math.ceil(len(steps) / buckets)
    kept = {0, len(steps) - 1}
    for start in range(0, len(steps), size):
        bucket = values[start : start + size]
        kept.update(start + bucket.index(extreme) for extreme in (min(bucket), max(bucket)))
    return [(steps[at], values[at]) for at in sorted(kept)]


def round_ticks(low: float, high: float, count: int) -> list[float]:
    """About `count` round numbers between `low` and `high`."""
    rough = (high - low) / count
    unit = next(size for n in (1, 2, 5, 10) if (size := n * 10.0 ** math.floor(math.log10(rough))) >= rough * 0.999)
    return [float(f"{n * unit:.10g}") for n in range(math.ceil(low / unit), math.floor(high / unit) + 1)]


def y_axis(values: list[float], may_be_log: bool) -> tuple[Callable[[float], float], list[float]]:
    """Return a function from value to y position, and the ticks. A wide positive range may get a log scale."""
    low, high = min(values), max(values)
    is_log = may_be_log and low > 0 and high / low > 30
    scale: Callable[[float], float] = math.log10 if is_log else float
    bottom, top = scale(low), scale(high)
    margin = max((top - bottom) * 0.06, abs(top) * (1e-4 if top > bottom else 0.1)) or 1
    bottom, top = bottom - margin, top + margin
    ticks = round_ticks(bottom, top, 6)
    if is_log:
        powers = [10.0**n for n in range(math.floor(bottom), math.ceil(top) + 1)]
        multiples = (1, 3) if len(powers) < 6 else (1,)
        ticks = [multiple * power for power in powers for multiple in multiples]
        ticks = [tick for tick in ticks if bottom <= scale(tick) <= top][:: 1 + len(ticks) // 12]
    return lambda value: TOP + (top - scale(value)) / (top - bottom) * (HEIGHT - TOP - BOTTOM), ticks


def _step_text(step: float) -> str:
    if step >= 1e6:
        return f"{step / 1e6:g}M"
    return f"{step / 1e3:g}k" if step >= 1e4 else f"{step:g}"


def svg_start(label: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="{escape(label)}" font-family="system-ui,sans-serif" font-size="11" fill="{TEXT}">'
    )


def tick_text(tick: float) -> str:
    return value_text(tick) if 0 < abs(tick) < 0.01 else f"{tick:.5g}"


def grid_lines(y: Callable[[float], float], ticks: Sequence[float]) -> list[str]:
    return [
        f'<path d="M{LEFT} {y(tick):.1f}H{WIDTH - RIGHT}" stroke="{GRID}"/>'
        f'<text x="{LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick_text(tick)}</text>'
        for tick in ticks
    ]


def _in_drawing_order(series: Sequence[Series], *, is_loss: bool) -> list[Series]:
    """Put the background first. A loss in it ends where it passes ten times the others' largest value."""
    front = [one for one in series if not one.is_background]
    limit = 10 * max((abs(value) for one in front for _, value in one.points if is_loss), default=0) or math.inf
    behind = []
    for one in reversed([one for one in series if one.is_background]):
        points = list(itertools.takewhile(lambda point: abs(point[1]) <= limit, one.points))
        points += [(step, math.copysign(limit, value)) for step, value in one.points[len(points) :][:1]]
        behind.append(replace(one, points=points))
    return [*behind, *front]


def chart(title: str, series: Sequence[Series], stages: Sequence[Band], restarts: Sequence[int]) -> str:
    """One metric's curves over the stages' bands, with a mark at each restart."""
    series = _in_drawing_order(series, is_loss="loss" in title)
    last = max(1, *(one.points[-1][0] for one in series), *(end for _, _, end in stages))
    y, ticks = y_axis([value for one in series for _, value in one.points], "loss" in title)

    def x(step: float) -> float:
        return LEFT + step / last * (WIDTH - LEFT - RIGHT)

    floor = HEIGHT - BOTTOM
    parts = [svg_start(f"{title} by step")]
    for number, (name, start, end) in enumerate(stages):
        shade = "#fff" if number % 2 else "#f3f5f8"
        room = x(end) - x(start)
        parts.append(
            f'<rect class="stage" x="{x(start):.1f}" y="2" width="{room:.1f}" height="{floor - 2}" '
            f'fill="{shade}"><title>{escape(name)}: steps {start} to {end}</title></rect>'
            f'<path d="M{x(start):.1f} 2V{floor}" stroke="#c8cdd5"/>'
            f'<text x="{x(start) + 4:.1f}" y="14">{escape(name[: max(0, int((room - 6) / 6.2))])}</text>'
        )
    parts += grid_lines(y, ticks)
    for tick in filter(float.is_integer, round_ticks(0, last, 7)):
        parts.append(f'<text x="{x(tick):.1f}" y="{floor + 17}" text-anchor="middle">{_step_text(tick)}</text>')
    for step in restarts:
        parts.append(
            f'<path class="restart" d="M{x(step):.1f} {TOP}V{floor}" stroke="{_MARK}" stroke-dasharray="2 3">'
            f"<title>restart at step {step}</title></path>"
        )
    for one in series:
        parts.append(_line(one, [(f"{x(step):.1f}", f"{y(value):.1f}") for step, value in one.points]))
    return "".join([*parts, f'<path d="M{LEFT} {floor}H{WIDTH - RIGHT}" stroke="#9aa1ac"/></svg>'])


def _line(series: Series, places: list[tuple[str, str]]) -> str:
    dashes = ' stroke-dasharray="2 4"' if series.symbol else ""
    parts = [
        f'<g opacity="{0.45 if series.faint else 1}"><title>{escape(series.label)}</title><polyline fill="none" '
        f'stroke="{series.colour}" stroke-width="{1 if series.is_background else 1.6}" stroke-linejoin="round"{dashes} '
        f'points="{" ".join(map(",".join, places))}"/>'
    ]
    if series.symbol:
        style = f'fill="{series.colour}" stroke="#fff" stroke-width="2" paint-order="stroke" font-size="12"'
        centred = 'text-anchor="middle" dominant-baseline="central"'
        parts += [f'<text x="{x}" y="{y}" {centred} {style}>{series.symbol}</text>' for x, y in places]
    elif series.is_background:  # a dot where it ends
        parts += [f'<circle cx="{x}" cy="{y}" r="2" fill="{series.colour}"/>' for x, y in places[-1:]]
    elif len(places) == 1 or (len(places) <= 40 and not series.faint):
        parts += [f'<circle cx="{x}" cy="{y}" r="2.2" fill="{series.colour}"/>' for x, y in places]
    return "".join([*parts, "</g>"])
