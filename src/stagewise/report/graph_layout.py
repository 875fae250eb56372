"""Places the nodes of a graph in layers from the top down, with grandalf's Sugiyama layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grandalf.graphs import Edge, Graph, Vertex
from grandalf.layouts import SugiyamaLayout, VertexViewer

Point = tuple[float, float]

_GAP_ACROSS = 26
_GAP_DOWN = 42
_ROW_WIDTH = 1100  # beyond it, the next unconnected part starts a new row


@dataclass
class Layout:
    """In pixels, from the top left."""

    corners: dict[str, Point] = field(default_factory=dict)  # each node's top left
    passages: dict[tuple[str, str], list[Point]] = field(default_factory=dict)  # by edge, its way past other layers
    width: float = 0
    height: float = 0


def lay_out(sizes: Mapping[str, Point], edges: Sequence[tuple[str, str]]) -> Layout:
    """`sizes` has each node's width and height. The edges form no cycle."""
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
