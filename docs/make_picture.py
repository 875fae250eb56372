"""Draws a picture for the manual from the run in the working directory.

python docs/make_picture.py status.svg                 the status table
python docs/make_picture.py curves.svg loss accuracy   these charts of the report
"""

import argparse
import io
from html import escape
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import DEFAULT_TERMINAL_THEME

from stagewise.cli.status_table import render
from stagewise.plan.stages import Plan
from stagewise.report.charts import HEIGHT, WIDTH
from stagewise.report.figures import figures
from stagewise.report.status import RunStatus
from stagewise.store.folders import Store
from stagewise.workflow.planning import read_plan

_CAPTION, _CHARACTER, _LINE = 30, 7.85, 18


def _svg(width: float, height: float, font: str, parts: list[str]) -> str:
    size = f'width="{width:.0f}" height="{height}" viewBox="0 0 {width:.0f} {height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{font}" font-size="13" fill="#1c2330">'
    return "\n".join([start, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def curves_picture(plan: Plan, titles: list[str]) -> str:
    variants = [stages for stages in plan.variants().values() if stages[0].curriculum]
    charts = {chart.title: chart for chart in figures(Store(), variants, {})}
    parts = []
    for number, title in enumerate(titles):
        chart, left = charts[title], number * WIDTH
        legend = [(one.colour, f"{one.symbol or '—'} {one.label}") for one in chart.series]
        if chart.restarts:
            legend.append(("#b07c0a", "┊ restart"))
        keys = "".join(f'<tspan dx="14" font-size="11" fill="{ink}">{escape(text)}</tspan>' for ink, text in legend)
        parts.append(f'<text x="{left + 12}" y="20"><tspan font-weight="bold">{escape(title)}</tspan>{keys}</text>')
        parts.append(chart.svg.replace("<svg", f'<svg x="{left}" y="{_CAPTION}" width="{WIDTH}" height="{HEIGHT}"'))
    return _svg(WIDTH * len(titles), HEIGHT + _CAPTION, "system-ui,sans-serif", parts)


def status_picture(plan: Plan) -> str:
    run_status = RunStatus(Store(), plan)
    parts = []
    width = 0
    lines = Console(file=io.StringIO(), width=120).render_lines(render(run_status))
    for row, line in enumerate(lines):
        column = 0
        for text, style, _ in line:
            if shown := text.rstrip():
                look = ""
                if style and style.bold:
                    look += ' font-weight="bold"'
                if style and style.dim:
                    look += ' opacity=".55"'
                if style and style.color:
                    look += f' fill="{style.color.get_truecolor(DEFAULT_TERMINAL_THEME).hex}"'
                place = f'x="{14 + column * _CHARACTER:.1f}" y="{24 + row * _LINE}"'
                fit = f'textLength="{len(shown) * _CHARACTER:.1f}" xml:space="preserve"'
                parts.append(f"<text {place} {fit}{look}>{escape(shown)}</text>")
                width = max(width, column + len(shown))
            column += len(text)
    return _svg(28 + width * _CHARACTER, 20 + len(lines) * _LINE, "Menlo,Consolas,DejaVu Sans Mono,monospace", parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("charts", nargs="*")
    parser.add_argument("--configfile", nargs="+", type=Path, default=[])
    given = parser.parse_args()
    current = read_plan(Store(), given.configfile)
    given.output.write_text(curves_picture(current, given.charts) if given.charts else status_picture(current), "utf-8")
