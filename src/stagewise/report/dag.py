"""The jobs as a picture, coloured by state. Neither form needs Graphviz."""

from collections import defaultdict
from dataclasses import dataclass
from html import escape
from pathlib import Path

from stagewise.jobs.graph import Job
from stagewise.plan.stages import Stage
from stagewise.report.changes import changes_from_parent
from stagewise.report.status import RunStatus, StageStatus

COLOURS = {  # fill and border
    "done": ("#dcf3e3", "#2b8a4b"),
    "running": ("#dbeafe", "#2563c9"),
    "interrupted": ("#fdf0cf", "#b07c0a"),
    "failed": ("#fde0de", "#c9362c"),
    "waiting": ("#f3f4f6", "#9aa1ac"),
}
_INK = "#1c2330"
_FAINT = "#566070"
_MAX_NOTES = 4
_MAX_CHARACTERS = 46
# In pixels:
_CHARACTER = 7.3
_LINE = 16
_PAD = 9
_GAP = 44
_MARGIN = 16


@dataclass
class _Box:
    """One job in the picture. Its first line is its rule's name."""

    job: Job
    state: str
    lines: list[str]
    column: int = 0
    x: float = 0
    y: float = 0
    width: float = 0

    @property
    def is_in_first_column(self) -> bool:
        return self.job.kind == "train" or self.job.spec.prepares_training

    @property
    def height(self) -> int:
        return _LINE * len(self.lines) + 2 * _PAD - 2

    @property
    def middle(self) -> float:
        """The height of its title, at which arrows meet it."""
        return self.y + _PAD + _LINE / 2 - 1


def _boxes(run_status: RunStatus, limit: int | None = None) -> dict[Path, _Box]:
    """By output, the jobs that a plain run needs or that have run."""
    stages = {stage.fingerprint: stage for stage in run_status.plan.stages}
    needed = {file for job in run_status.jobs if job.is_target for file in (*job.needs, *job.waits_for)}
    shown = [job for job in run_status.jobs if job.is_target or job.output in needed or job.output.exists()]
    boxes = {}
    for job in shown[:limit]:
        state, notes = run_status.job_state(job), []
        if job.kind == "train":
            notes = _training_notes(job.stage, stages.get(job.stage.parent or ""), state, run_status.of(job.stage))
        elif job.kind == "gate":
            notes = [f"{name} {bound}" for name, bound in job.stage.settings.require.items()]
        elif job.kind == "fetch":
            notes = [job.argument]
        boxes[job.output] = _Box(job, state, [job.rule, *map(_shortened, notes)])
    return boxes


def _training_notes(stage: Stage, parent: Stage | None, state: str, status: StageStatus) -> list[str]:
    if not status.end:
        steps = f"{stage.settings.epochs} epochs" if stage.settings.epochs else f"{stage.settings.steps} steps"
    elif status.step is None:
        steps = f"to step {status.end:,}"
    else:
        steps = f"step {status.step:,} of {status.end:,}"
    changes = changes_from_parent(stage, parent)
    notes = [f"{state}, {steps}", *changes[:_MAX_NOTES]]
    if len(changes) > _MAX_NOTES:
        notes.append(f"and {len(changes) - _MAX_NOTES} more")
    return notes


def _shortened(note: str) -> str:
    note = " ".join(note.replace(" -> ", " → ").split())
    return note if len(note) <= _MAX_CHARACTERS else f"{note[: _MAX_CHARACTERS - 1]}…"


def _edges(boxes: dict[Path, _Box]) -> list[tuple[_Box, _Box]]:
    """The arrows. Of the gates that a stage waits for, those that its parent waits for too are left out."""
    edges = []
    for box in boxes.values():
        earlier = {file for need in box.job.needs if need in boxes for file in boxes[need].job.waits_for}
        files = [*box.job.needs, *(file for file in box.job.waits_for if file not in earlier)]
        edges += [(boxes[file], box) for file in files if file in boxes]
    return edges


def mermaid(run_status: RunStatus) -> str:
    """The picture as Mermaid text."""
    boxes = _boxes(run_status)
    names = {id(box): f"job{number}" for number, box in enumerate(boxes.values())}
    lines = ["flowchart TD"]
    for box in boxes.values():
        texts = map(_escaped_for_mermaid, box.lines)
        lines.append(f'    {names[id(box)]}["{"<br/>".join(texts)}"]:::{box.state}')
    lines += [f"    {names[id(source)]} --> {names[id(target)]}" for source, target in _edges(boxes)]
    lines += [f"    classDef {state} fill:{fill},stroke:{line},color:{_INK}" for state, (fill, line) in COLOURS.items()]
    return "\n".join(lines) + "\n"


def _escaped_for_mermaid(text: str) -> str:
    return "".join(char if char.isalnum() or char in " ,.:_" else f"#{ord(char)};" for char in text)


def _lay_out(boxes: dict[Path, _Box], left: float) -> tuple[float, float]:
    """Place the boxes, and return the picture's size. Each stage is a band, with its training on the left."""
    bands: dict[str, list[_Box]] = defaultdict(list)
    for box in boxes.values():
        follows = [boxes[file].column + 1 for file in box.job.needs if file in boxes]
        box.column = 0 if box.is_in_first_column else max(follows, default=1)
        bands[box.job.stage.fingerprint].append(box)
    widths: dict[int, float] = defaultdict(float)
    for box in boxes.values():
        widths[box.column] = max(widths[box.column], max(map(len, box.lines)) * _CHARACTER + 2 * _PAD)
    top: float = _MARGIN
    for band in bands.values():
        filled: dict[int, float] = {}
        for box in band:
            box.x = left + sum(width + _GAP for column, width in widths.items() if column < box.column)
            box.y, box.width = filled.get(box.column, top), widths[box.column]
            filled[box.column] = box.y + box.height + (22 if box.column == 0 else 8)
            if box.job.kind == "train":  # the other columns start beside it
                top = box.y
        top = max(filled.values()) + 16
    return left + sum(widths.values()) + _GAP * (len(widths) - 1) + _MARGIN, top


def _route(source: _Box, target: _Box, column: list[_Box]) -> str:
    """An arrow's SVG path. `column` holds the boxes of the first column, from the top."""
    if target.column > source.column:
        start, end = source.x + source.width, target.x - 1
        here, there = source.middle, target.middle
        return f"M{start:.0f} {here}C{start + 24:.0f} {here} {end - 26:.0f} {there} {end:.0f} {there}"
    if source.column > target.column:  # from a gate, back along the top of the stage that waits
        x, y = target.x + target.width - 28, target.y - 13
        return f"M{source.x + source.width / 2:.0f} {source.y + source.height}V{y}H{x:.0f}V{target.y - 1}"
    if column.index(target) == column.index(source) + 1:
        return f"M{source.x + 28:.0f} {source.y + source.height}V{target.y - 1}"
    bend = source.x - min(46, 22 + 6 * (column.index(target) - column.index(source)))
    return f"M{source.x} {source.middle}C{bend} {source.middle} {bend} {target.middle} {target.x - 1} {target.middle}"


def svg(run_status: RunStatus, limit: int | None = None) -> str:
    """The picture as SVG, with at most `limit` jobs."""
    boxes = _boxes(run_status, limit)
    column = [box for box in boxes.values() if box.is_in_first_column]
    width, height = _lay_out(boxes, _MARGIN + 26)
    width = max(width, 560)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height + 22:.0f}" '
        f'viewBox="0 0 {width:.0f} {height + 22:.0f}" role="img" aria-label="The jobs and their states" '
        f'font-family="ui-monospace,Menlo,Consolas,DejaVu Sans Mono,monospace" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/><marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" '
        f'markerWidth="6" markerHeight="6" orient="auto"><path d="M0 0L8 4L0 8z" fill="{_FAINT}"/></marker>',
    ]
    for source, target in _edges(boxes):
        dashes = ' stroke-dasharray="4 3"' if source.job.spec.holds_back_later_stages else ""
        parts.append(
            f'<path d="{_route(source, target, column)}" fill="none" stroke="{_FAINT}" '
            f'stroke-width="1.2"{dashes} marker-end="url(#arrow)"/>'
        )
    for box in boxes.values():
        fill, border = COLOURS[box.state]
        parts.append(
            f'<g><title>{box.state}</title><rect x="{box.x:.0f}" y="{box.y}" width="{box.width:.0f}" '
            f'height="{box.height}" rx="6" fill="{fill}" stroke="{border}"/>'
        )
        for number, line in enumerate(box.lines):
            style = f'fill="{_FAINT}"' if number else f'fill="{_INK}" font-weight="bold"'
            text = escape("".join(filter(str.isprintable, line)))
            parts.append(f'<text x="{box.x + _PAD:.0f}" y="{box.middle + 4 + number * _LINE}" {style}>{text}</text>')
        parts.append("</g>")
    x = _MARGIN + 26.0
    for state, (fill, border) in COLOURS.items():
        parts.append(
            f'<rect x="{x:.0f}" y="{height - 4}" width="11" height="11" rx="3" fill="{fill}" stroke="{border}"/>'
        )
        parts.append(f'<text x="{x + 17:.0f}" y="{height + 6}" fill="{_FAINT}">{state}</text>')
        x += 36 + len(state) * _CHARACTER
    return "\n".join([*parts, "</svg>\n"])
