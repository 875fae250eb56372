"""The report's charts of a search: the score of each variant against each of its swept values."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from html import escape

from stagewise.plan.choices import Ranking, Standing
from stagewise.report import charts
from stagewise.report.charts import BOTTOM, HEIGHT, LEFT, RIGHT, WIDTH
from stagewise.report.figures import Figure

_CHOSEN = charts.Series("chosen", "#2563c9", [], symbol="●")
_OTHER = charts.Series("not chosen", "#8b95a5", [], symbol="●")
_OFF_SCALE = charts.Series("diverged, or off the scale", "#c9362c", [], symbol="✕")
_INSET = 22  # between the ends of the axis and the outermost values
_MAX_LABELS = 8

Value = int | float | str


def score_figures(rankings: Sequence[Ranking]) -> Iterator[Figure]:
    """A chart for each swept key, at each stage where several variants have been scored."""
    for ranking in rankings:
        standings = [standing for standing in ranking.standings if standing.state != "waiting"]
        values = [value for standing in standings if (value := ranking.value_of(standing)) is not None]
        if len(standings) < 2 or not values:
            continue
        limit = 10 * max(abs(values[0]), abs(statistics.median_low(values))) or math.inf  # the best is always shown
        for key in standings[0].values:
            if len({standing.values[key] for standing in standings}) > 1:
                yield _figure(ranking, standings, key, limit)


def _figure(ranking: Ranking, standings: list[Standing], key: str, limit: float) -> Figure:
    title = f"{ranking.measure} after {ranking.stage}, by {key}"
    values = {
        one.name: value for one in standings if (value := ranking.value_of(one)) is not None and abs(value) <= limit
    }
    y, ticks = charts.y_axis(list(values.values()), "loss" in ranking.measure)
    x, labels = _x_axis([standing.values[key] for standing in standings])
    floor = HEIGHT - BOTTOM
    parts = [charts.svg_start(title), *charts.grid_lines(y, ticks)]
    parts += [
        f'<text x="{x(at):.1f}" y="{floor + 17}" text-anchor="middle">{escape(text)}</text>' for at, text in labels
    ]
    is_lower_better = len(ranking.weights) == 1 and ranking.weights[ranking.measure] < 0
    chosen, shown = {standing.name for standing in ranking.chosen}, set()
    for standing in reversed(standings):
        value = values.get(standing.name)
        kind = _OFF_SCALE if value is None else _CHOSEN if standing.name in chosen else _OTHER
        height = y(value) if value is not None else 10 if is_lower_better else floor - 6
        shown.add(kind.label)
        position = f'x="{x(standing.values[key]):.1f}" y="{height:.1f}"'
        parts.append(
            f'<text class="variant" {position} fill="{kind.colour}" font-size="12" text-anchor="middle" '
            f'dominant-baseline="central"><title>{escape(standing.name)}</title>{kind.symbol}</text>'
        )
    parts.append(f'<path d="M{LEFT} {floor}H{WIDTH - RIGHT}" stroke="#9aa1ac"/></svg>')
    legend = [kind for kind in (_CHOSEN, _OTHER, _OFF_SCALE) if kind.label in shown]
    return Figure(title, legend, "".join(parts), restarts=False)


def _x_axis(values: list[Value]) -> tuple[Callable[[Value], float], list[tuple[Value, str]]]:
    """Return a function from value to x position, and the labels. A wide positive range gets a log scale."""
    left, width = LEFT + _INSET, WIDTH - LEFT - RIGHT - 2 * _INSET
    numbers = sorted({value for value in values if not isinstance(value, str)})
    if any(isinstance(value, str) for value in values):
        distinct: list[Value] = [*numbers, *sorted({value for value in values if isinstance(value, str)})]
        labels = [(value, str(value)[:12]) for value in distinct[:: math.ceil(len(distinct) / _MAX_LABELS)]]
        return lambda value: left + (distinct.index(value) + 0.5) / len(distinct) * width, labels
    low, high = numbers[0], numbers[-1]
    is_log = low > 0 and high / low > 30
    scale: Callable[[float], float] = math.log10 if is_log else float
    ticks: Sequence[float] = charts.round_ticks(low, high, 6)
    if is_log:
        powers = [float(f"1e{n}") for n in range(math.floor(scale(low)), math.ceil(scale(high)) + 1)]
        ticks = [times * power for power in powers for times in ((1, 3) if len(powers) < 6 else (1,))]
        ticks = [tick for tick in ticks if low <= tick <= high]
    if len(numbers) < len(values) and len(numbers) <= _MAX_LABELS:  # the values of a list
        ticks = numbers
    return (
        lambda value: left + (scale(float(value)) - scale(low)) / (scale(high) - scale(low)) * width,
        [(tick, charts.tick_text(tick)) for tick in ticks[:: math.ceil(len(ticks) / _MAX_LABELS) or 1]],
    )
