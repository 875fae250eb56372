"""Draws the run's graph as SVG: a card for each stage or task, with a box for each of its jobs."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from grandalf.graphs import Edge, Graph, Vertex
from grandalf.layouts import SugiyamaLayout, VertexViewer

from stagewise.plan.stages import Stage
from stagewise.report.dag import COLOURS, INK, JobBox, job_boxes, job_edges
from stagewise.report.status import RunStatus

_FAINT = "#566070"
# In pixels:
_CHARACTER = 7.3
_LINE = 16
_PAD = 8
_BETWEEN_BOXES = 3
_MARGIN = 16
_LEGEND_WIDTH = 540

Cards = dict[str, list[JobBox]]
"""The boxes of each card, by the fingerprint of its stage or task, or by the rule of its choice or place."""
Point = tuple[float, float]

_GAP_ACROSS = 26
_GAP_DOWN = 42
_ROW_WIDTH = 1100  # beyond it, the next unconnected part starts a new row


def svg(run_status: RunStatus, limit: int | None = None) -> str:
    """The picture, with at most `limit` jobs."""
    cards, edges = _cards_and_edges(run_status, limit)
    sizes = {name: _size(boxes) for name, boxes in cards.items()}
    layout = lay_out(sizes, list(edges))
    width = max(layout.width, _LEGEND_WIDTH) + 2 * _MARGIN
    height = layout.height + 2 * _MARGIN + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="{-_MARGIN} {-_MARGIN} {width:.0f} {height:.0f}" role="img" aria-label="The jobs and their states" '
        f'font-family="ui-monospace,Menlo,Consolas,DejaVu Sans Mono,monospace" font-size="12">',
        f'<rect x="{-_MARGIN}" y="{-_MARGIN}" width="100%" height="100%" fill="#fff"/>',
        '<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">'
        f'<path d="M0 0L8 4L0 8z" fill="{_FAINT}"/></marker>',
    ]
    for (source, target), is_gated in edges.items():
        (source_x, source_y), (target_x, target_y) = layout.corners[source], layout.corners[target]
        start = source_x + sizes[source][0] / 2, source_y + sizes[source][1]
        end = target_x + sizes[target][0] / 2, target_y - 1
        parts.append(_arrow([start, *layout.passages[source, target], end], is_gated=is_gated))
    for name, boxes in cards.items():
        x, y = layout.corners[name]
        for box in boxes:
            parts.append(_box(box, (x, y), sizes[name][0]))
            y += _height(box) + _BETWEEN_BOXES
    return "\n".join([*parts, *_legend(layout.height + 18), "</svg>\n"])


def _cards_and_edges(run_status: RunStatus, limit: int | None) -> tuple[Cards, dict[tuple[str, str], bool]]:
    """Return the cards, and whether each edge waits for a gate. A step that is only evaluated has no own card."""
    boxes = job_boxes(run_status, limit)
    built_on = {fingerprint for result in run_status.plan.results for fingerprint in result.built_on}

    def card_of(box: JobBox) -> str:
        if box.job is None:
            return box.lines[0]
        owner = box.job.owner
        if isinstance(owner, Stage) and owner.whole_stage and owner.fingerprint not in built_on:
            return owner.whole_stage
        return owner.fingerprint

    cards: Cards = defaultdict(list)
    for box in boxes.values():
        if box.job is None or card_of(box) == box.job.owner.fingerprint or box.state not in ("done", "waiting"):
            cards[card_of(box)].append(box)
    order = {name: number for number, name in enumerate(cards)}
    edges: dict[tuple[str, str], bool] = {}
    for source, target in job_edges(boxes):
        edge = card_of(source), card_of(target)
        if edge[0] not in order or edge[1] not in order:
            continue
        if source.job is None or order[edge[0]] < order[edge[1]]:  # evaluations may point back
            edges[edge] = edges.get(edge, False) or bool(source.job and source.job.spec.holds_back_later_stages)
    return dict(cards), edges


def _height(box: JobBox) -> int:
    return _LINE * len(box.lines) + (12 if box.is_main else 4)


def _size(boxes: list[JobBox]) -> Point:
    longest = max(len(line) for box in boxes for line in box.lines)
    return longest * _CHARACTER + 2 * _PAD, sum(map(_height, boxes)) + _BETWEEN_BOXES * (len(boxes) - 1)


def _arrow(points: list[Point], *, is_gated: bool) -> str:
    path = f"M{points[0][0]:.0f} {points[0][1]:.0f}"
    for (x, y), (next_x, next_y) in itertools.pairwise(points):
        if abs(x - next_x) < 1:
            path += f"V{next_y:.0f}"
        else:  # a curve, and then a straight end for the arrow's head
            middle = (y + next_y - 6) / 2
            path += f"C{x:.0f} {middle:.0f} {next_x:.0f} {middle:.0f} {next_x:.0f} {next_y - 6:.0f}V{next_y:.0f}"
    dashes = ' stroke-dasharray="4 3"' if is_gated else ""
    return f'<path d="{path}" fill="none" stroke="{_FAINT}" stroke-width="1.2"{dashes} marker-end="url(#arrow)"/>'


def _box(box: JobBox, corner: Point, width: float) -> str:
    x, y = corner
    fill, border = COLOURS[box.state]
    dashes = ' stroke-dasharray="4 3"' if box.is_place else ""
    parts = [
        f'<g><title>{box.state}</title><rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_height(box)}" '
        f'rx="5" fill="{fill}" stroke="{border}"{dashes}/>'
    ]
    baseline = y + (_height(box) - _LINE * len(box.lines)) / 2 + 12
    for number, line in enumerate(box.lines):
        weight = ' font-weight="bold"' if number == 0 and box.is_main else ""
        text = escape("".join(filter(str.isprintable, line)))
        position = f'x="{x + _PAD:.0f}" y="{baseline + number * _LINE:.0f}"'
        parts.append(f'<text {position} fill="{_FAINT if number else INK}"{weight}>{text}</text>')
    return "\n".join([*parts, "</g>"])


def _legend(top: float) -> list[str]:
    parts = []
    x = 0.0
    for state, (fill, border) in COLOURS.items():
        parts.append(f'<rect x="{x:.0f}" y="{top:.0f}" width="11" height="11" rx="3" fill="{fill}" stroke="{border}"/>')
        parts.append(f'<text x="{x + 17:.0f}" y="{top + 10:.0f}" fill="{_FAINT}">{state}</text>')
        x += 36 + len(state) * _CHARACTER
    return parts


@dataclass
class Layout:
    """Positions in pixels, from the top left."""

    corners: dict[str, Point] = field(default_factory=dict)  # each node's top left
    passages: dict[tuple[str, str], list[Point]] = field(default_factory=dict)  # by edge, its waypoints
    width: float = 0
    height: float = 0


def lay_out(sizes: Mapping[str, Point], edges: Sequence[tuple[str, str]]) -> Layout:
    """Lay out an acyclic graph. `sizes` has each node's width and height."""
    vertices = {name: Vertex(name) for name in sizes}
    for name, vertex in vertices.items():
        vertex.view = VertexViewer(*sizes[name])
    graph = Graph(list(vertices.values()), [Edge(vertices[source], vertices[target]) for source, target in edges])
    order = {name: number for number, name in enumerate(sizes)}
    parts = sorted(graph.C, key=lambda part: min(order[vertex.data] for vertex in part.sV))
    whole = Layout()
    left = top = 0.0
    for part in (_lay_out_connected(part, order) for part in parts):
        if left and left + part.width > _ROW_WIDTH:
            left, top = 0, whole.height + _GAP_DOWN
        whole.corners.update({name: (x + left, y + top) for name, (x, y) in part.corners.items()})
        whole.passages.update({edge: [(x + left, y + top) for x, y in way] for edge, way in part.passages.items()})
        whole.width = max(whole.width, left + part.width)
        whole.height = max(whole.height, top + part.height)
        left += part.width + _GAP_ACROSS
    return whole


def _lay_out_connected(part: Any, order: Mapping[str, int]) -> Layout:
    sugiyama = SugiyamaLayout(part)
    sugiyama.xspace = _GAP_ACROSS
    sugiyama.yspace = _GAP_DOWN
    sugiyama.dw = sugiyama.dh = 2  # the room for an edge that passes a layer
    roots = sorted((vertex for vertex in part.sV if not vertex.e_in()), key=lambda vertex: order[vertex.data])
    sugiyama.init_all(roots=roots, inverted_edges=[])
    sugiyama.draw()

    views = [vertex.view for layer in sugiyama.layers for vertex in layer]
    left = min(view.xy[0] - view.w / 2 for view in views)
    top = min(view.xy[1] - view.h / 2 for view in views)
    heights = [max(vertex.view.h for vertex in layer) for layer in sugiyama.layers]

    def entry(vertex: Any) -> Point:
        """The middle of the vertex, at the top of its layer."""
        x, y = vertex.view.xy
        return x - left, y - heights[sugiyama.grx[vertex].rank] / 2 - top

    layout = Layout(
        width=max(view.xy[0] + view.w / 2 for view in views) - left,
        height=max(view.xy[1] + view.h / 2 for view in views) - top,
    )
    for vertex in part.sV:
        x, y = entry(vertex)
        layout.corners[vertex.data] = x - vertex.view.w / 2, y
    for edge in part.sE:
        source, target = edge.v
        first, last = sugiyama.grx[source].rank, sugiyama.grx[target].rank
        x, y = entry(source)
        way = [(x, y + heights[first])]
        for rank in range(first + 1, last):
            x, y = entry(sugiyama.ctrls[edge][rank])
            way += [(x, y), (x, y + heights[rank])]
        layout.passages[source.data, target.data] = way
    return layout
