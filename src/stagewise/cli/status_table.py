"""`stagewise status`: the stages as a table, or as JSON."""

import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stagewise.errors import StagewiseError
from stagewise.report.status import RunStatus, StageStatus, metrics_text
from stagewise.store.folders import Store
from stagewise.terminal import duration_text
from stagewise.workflow.planning import read_plan

_STYLES = {"done": "green", "running": "blue", "interrupted": "yellow", "failed": "bold red", "waiting": "dim"}
_SECONDS_BETWEEN_UPDATES = 2


def show_status(files: Sequence[Path], overrides: Sequence[str], *, as_json: bool, watch: bool) -> None:
    def read() -> tuple[str, list[StageStatus]]:
        run_status = RunStatus(Store(), read_plan(Store(), files, overrides))
        return run_status.plan.name, [run_status.of(stage) for stage in run_status.plan.stages]

    def updates() -> Iterator[tuple[str, list[StageStatus]]]:
        yield read()
        while watch:
            time.sleep(_SECONDS_BETWEEN_UPDATES)
            with suppress(StagewiseError):  # a config that is being edited
                yield read()

    console = Console()
    if not console.is_terminal:
        console.width = 200
    with suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for update in updates():
                    live.update(render(*update), refresh=True)
        for name, stages in updates():
            if as_json:
                print(json.dumps({"name": name, "stages": list(map(dataclasses.asdict, stages))}), flush=True)
            else:
                console.print(render(name, stages))


def _cells(status: StageStatus) -> dict[str, Text | str]:
    """A stage's row, by column. The user's text goes in as `Text`, in which brackets are no markup."""
    latest = {name: value for name, value in status.latest.items() if name.partition("/")[0] != "lr"}
    final = {f"val_{name.removeprefix('val_')}": value for name, value in status.validation.items()}
    best = [*metrics_text(status.best["metrics"], 2), f"at step {status.best['step']:,}"] if status.best else []
    return {
        "stage": Text("/".join(filter(None, [status.variant, status.name])), "bold"),
        "state": Text(status.state, _STYLES[status.state]),
        "step": _steps_text(status),
        "steps/s": f"{status.speed:.3g}" if status.speed else "",
        "left": duration_text(status.seconds_left) if status.seconds_left else "",
        "latest": Text("\n".join(metrics_text(final or latest, 3))),
        "best": Text("\n".join(best)),
        "tries": str(status.attempts or ""),
        "Slurm job": status.slurm_job or "",
    }


def _steps_text(status: StageStatus) -> str:
    """Such as 300/500, or -/500 before the first step. A finished stage shows only its last step."""
    step = f"{status.step:,}" if status.step else ""
    if status.end and status.state != "done":
        return f"{step or '-'}/{status.end:,}"
    return step


def render(name: str, stages: Sequence[StageStatus]) -> Group:
    """The table of a run, and below it a note on each failure, retraining and early end."""
    rows = [_cells(status) for status in stages]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(
            column, justify="right" if column in ("step", "steps/s", "left", "tries") else "left", overflow="fold"
        )
    notes = []
    for status, row in zip(stages, rows, strict=True):
        table.add_row(*(row[column] for column in columns))
        if status.error:
            notes.append(Text.assemble(row["stage"], f" failed: {status.error}\n  Its log is {status.log}"))
        if status.trains_again_because:
            notes.append(Text.assemble(row["stage"], f" will train again: {'; '.join(status.trains_again_because)}"))
        if status.ended_by not in (None, "its length"):
            notes.append(Text.assemble(row["stage"], f" was ended by {status.ended_by}"))
    if notes:
        notes.insert(0, Text())
    return Group(Text(f"results/{name}/", "dim"), table, *notes)
