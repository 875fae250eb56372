"""`stagewise status`: the stages and tasks as tables, or as JSON."""

import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stagewise.config.load import load_config
from stagewise.errors import StagewiseError, some_of
from stagewise.plan.stages import Plan
from stagewise.plan.tasks import Task
from stagewise.remote.catalog import Catalog
from stagewise.remote.connection import Remote
from stagewise.remote.sender import lag_lines
from stagewise.report.changes import value_text
from stagewise.report.leaderboard import leaderboard, open_choices_text
from stagewise.report.sizes import sizes_text
from stagewise.report.status import (
    RunStatus,
    StageStatus,
    TaskStatus,
    TreeRow,
    history_text,
    metrics_text,
    tree_rows,
    usage_text,
)
from stagewise.store.folders import Store
from stagewise.store.metrics_table import is_setting
from stagewise.terminal import duration_text
from stagewise.workflow.files import config_options
from stagewise.workflow.outdated import RunOutlook
from stagewise.workflow.planning import outlook_for

_STYLES = {
    "done": "green",
    "running": "blue",
    "interrupted": "yellow",
    "failed": "bold red",
    "diverged": "red",
    "waiting": "dim",
    "outdated": "magenta",
}
_SECONDS_BETWEEN_UPDATES = 2
_MAX_EVALUATIONS = 6  # in a stage's row
_MAX_LEADERS = 20


def show_status(files: Sequence[Path], overrides: Sequence[str], *, as_json: bool, watch: bool) -> None:
    def show() -> Group | str:
        outlook = outlook_for(Store(), load_config(files, overrides))
        run_status = status_of(outlook)
        question = outlook.question(config_options(files, overrides)) if outlook.is_costly(outlook.affected) else []
        remote = _remote_state(run_status.plan)
        if as_json:
            return _json_text(run_status, remote)
        return Group(render(run_status), *map(Text, [*_remote_lines(remote), *question]))

    def updates() -> Iterator[Group | str]:
        yield show()
        while watch:
            time.sleep(_SECONDS_BETWEEN_UPDATES)
            with suppress(StagewiseError):  # a config that is being edited
                yield show()

    console = Console()
    if not console.is_terminal:
        console.width = 200
    with suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for update in updates():
                    live.update(update, refresh=True)
        for update in updates():
            if as_json:
                print(update, flush=True)
            else:
                console.print(update)


def status_of(outlook: RunOutlook) -> RunStatus:
    """Return the status. It shows outdated results until a run or `redo` replaces them."""
    return RunStatus(outlook.store, outlook.as_kept if outlook.outdated else outlook.plan, outlook.causes())


def _remote_state(plan: Plan) -> dict[str, Any]:
    """What the remote had when a command last asked it. `status` itself needs no network."""
    if plan.remote is None:
        return {}
    store = Store()
    return {
        "address": plan.remote,
        "behind": list(lag_lines(Catalog(Remote(store, plan.remote)), plan.results)),
        "not_taken": [one.key for one in plan.results if store.folder(one.fingerprint).placeholder_mark.exists()],
    }


def _remote_lines(state: dict[str, Any]) -> Iterator[str]:
    if state and state["behind"]:
        yield f"The remote {state['address']} is behind: {some_of(state['behind'])}."
    elif state:
        yield f"The remote {state['address']} has all results and checkpoints that are here."
    if state and state["not_taken"]:
        yield f"Only on the remote: {some_of(state['not_taken'])}."


def _json_text(run_status: RunStatus, remote: dict[str, Any]) -> str:
    plan = run_status.plan
    stages = [dataclasses.asdict(run_status.of(stage)) for stage in plan.stages]
    tasks = [dataclasses.asdict(run_status.of_task(task)) for task in plan.tasks]
    leaders = {"leaderboard": list(map(dataclasses.asdict, leaderboard(plan)))} if plan.chooses else {}
    return json.dumps(
        {"name": plan.name, "stages": stages, "tasks": tasks, **leaders, **({"remote": remote} if remote else {})}
    )


def _cells(row: TreeRow, status: StageStatus) -> dict[str, Text | str]:
    """Return a stage's row by column. User text is wrapped in `Text`, so that brackets are not read as markup."""
    latest = {name: value for name, value in status.latest.items() if not is_setting(name)}
    if usage := usage_text(status):
        latest = {name: value for name, value in latest.items() if name not in ("tokens", "grad_norm")}
    final = {f"val_{name.removeprefix('val_')}": value for name, value in status.validation.items()}
    best = [*metrics_text(status.best["metrics"], 2), f"at step {status.best['step']:,}"] if status.best else []
    shown = metrics_text(final or latest, 3)
    further = [f"{label}: {', '.join(metrics_text(metrics, 2))}" for label, metrics in status.evaluations.items()]
    further = further[-_MAX_EVALUATIONS:]
    below = f"\n{row.lines_below}" * (max(len(shown), len(best), len(further), len(usage), 1) - 1)
    return {
        "stage": Text.assemble((row.lines, "dim"), (row.stage.key, "bold"), (row.origin + below, "dim")),
        "state": Text(status.state, _STYLES[status.state]),
        "step": _steps_text(status),
        "nodes": str(status.sizes[-1]["nodes"]) if status.sizes and status.state == "running" else "",
        "steps/s": f"{status.speed:.3g}" if status.speed else "",
        "left": duration_text(status.seconds_left) if status.seconds_left else "",
        "tokens": "\n".join(usage),
        "latest": Text("\n".join(shown)),
        "evaluations": Text("\n".join(further)),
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


def _task_cells(task: Task, status: TaskStatus) -> dict[str, Text | str]:
    return {
        "task": Text(task.key, "bold"),
        "state": Text(status.state, _STYLES[status.state]),
        "metrics": Text("\n".join(metrics_text(status.metrics))),
        "took": duration_text(status.seconds) if status.seconds else "",
        "tries": str(status.attempts or ""),
        "Slurm job": status.slurm_job or "",
    }


def _table(rows: Sequence[dict[str, Text | str]]) -> Table:
    """Build a table, without the columns that are empty in every row."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        is_number = column in ("step", "nodes", "steps/s", "left", "took", "tries")
        table.add_column(Text(column), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row[column] for column in columns))
    return table


def _notes(key: str, status: StageStatus | TaskStatus) -> Iterator[Text]:
    name = Text(key, "bold")
    if status.error:
        yield Text.assemble(
            name,
            f" {'diverged' if status.state == 'diverged' else 'failed'}: {status.error}\n  Its log is {status.log}",
        )
    if status.outdated_because:
        yield Text.assemble(name, f" is outdated: {some_of(status.outdated_because)}")
    for phrase in history_text(status):
        yield Text.assemble(name, f" {phrase}")
    if isinstance(status, TaskStatus):
        return
    if status.trains_again_because:
        yield Text.assemble(name, f" will train again: {'; '.join(status.trains_again_because)}")
    if status.kept_steps:
        yield Text.assemble(name, f" {status.kept_steps}")
    if len(status.sizes) > 1:
        yield Text.assemble(name, f" {sizes_text(status.sizes)}")
    for rollback in status.rollbacks:
        what = "went back to step {at:,} and skipped the data of {steps:,} step(s), as {cause}"
        yield Text.assemble(name, f" {what.format(**rollback)}")
    if status.ended_by not in (None, "its length"):
        yield Text.assemble(name, f" was ended by {status.ended_by}")


def _leaderboard(plan: Plan) -> Iterator[Text | Table]:
    rows = leaderboard(plan)
    cells: list[dict[str, Text | str]] = [
        {
            "#": str(number),
            "variant": Text(row.name, "bold"),
            **{f"{key} ": Text(value_text(value)) for key, value in row.values.items() if f"{key}=" not in row.name},
            **{
                f"{ranking.measure} after {ranking.stage}": ""
                if (value := row.scores.get(ranking.stage)) is None
                else f"{value:.4g}"
                for ranking in plan.rankings
            },
            "outcome": Text(row.outcome, {"best": "bold green", "diverged": "red"}.get(row.outcome, "")),
        }
        for number, row in enumerate(rows[:_MAX_LEADERS], 1)
    ]
    if cells:
        yield from (Text(), Text("Leaderboard, by validation", "dim"), _table(cells))
    if len(rows) > _MAX_LEADERS:
        yield Text(f"and {len(rows) - _MAX_LEADERS} more, which --json lists", "dim")
    yield from map(Text, open_choices_text(plan))


def render(run_status: RunStatus) -> Group:
    """The tree of a run's stages, its tasks, and below them a note on each failure, retraining, rollback and end."""
    plan = run_status.plan
    stages = [(row, run_status.of(row.stage)) for row in tree_rows(plan.stages)]
    tasks = [(task, run_status.of_task(task)) for task in plan.tasks]
    parts: list[Text | Table] = [Text(f"results/{plan.name}/", "dim")]
    if stages:
        parts.append(_table([_cells(*stage) for stage in stages]))
    if tasks:
        parts += [Text(), _table([_task_cells(*task) for task in tasks])]
    notes = [note for row, status in stages for note in _notes(row.stage.key, status)]
    notes += [note for task, status in tasks for note in _notes(task.key, status)]
    if notes:
        parts += [Text(), *notes]
    return Group(*parts, *_leaderboard(plan))
