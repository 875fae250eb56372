"""The job graph, coloured by state: the text of each job's box, and the graph as Mermaid text."""

import functools
from dataclasses import dataclass
from pathlib import Path

from stagewise.config.tree import TARGET
from stagewise.errors import some_of
from stagewise.jobs.choice_graph import ChoiceNode, choice_nodes
from stagewise.jobs.graph import Job
from stagewise.plan.choices import Place
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.report.changes import changes_from_parent
from stagewise.report.status import RunStatus, metrics_text

COLOURS = {  # fill and border
    "done": ("#dcf3e3", "#2b8a4b"),
    "running": ("#dbeafe", "#2563c9"),
    "interrupted": ("#fdf0cf", "#b07c0a"),
    "outdated": ("#efe4fb", "#7a45b8"),
    "failed": ("#fde0de", "#c9362c"),
    "waiting": ("#f3f4f6", "#9aa1ac"),
}
INK = "#1c2330"
_MAX_NOTES = 4
_MAX_CHARACTERS = 46


@dataclass(frozen=True)
class JobBox:
    """One job in the picture. Its first line is its rule's name."""

    output: Path
    inputs: list[Path]
    state: str
    lines: list[str]
    job: Job | None = None  # None for a choice or a place
    is_place: bool = False

    @property
    def is_main(self) -> bool:
        """Whether it is the first box of its card."""
        return self.job is None or self.job.spec.makes_result


def job_boxes(run_status: RunStatus, limit: int | None = None) -> dict[Path, JobBox]:
    """By output, the jobs that a plain run needs or that have run, and the choices and places of a search."""
    needed = {file for job in run_status.jobs if job.is_target for file in (*job.needs, *job.waits_for)}
    needed |= {run_status.main_jobs[stage.fingerprint].output for stage in run_status.plan.stages if stage.diverged}
    shown = [job for job in run_status.jobs if job.is_target or job.output in needed or job.output.exists()]
    nodes = choice_nodes(run_status.store, run_status.plan)
    boxes = {}
    for job in shown[:limit]:
        state = run_status.job_state(job)
        inputs = [*_inputs(job), *(nodes[rule].output for rule in job.choices)]
        lines = [job.rule, *map(_shortened, _notes(job, state, run_status))]
        boxes[job.output] = JobBox(job.output, inputs, state, lines, job)
    for node in list(nodes.values())[: None if limit is None else limit - len(boxes)]:
        boxes[node.output] = _choice_box(node, run_status.plan)
    return boxes


def _choice_box(node: ChoiceNode, plan: Plan) -> JobBox:
    source = node.source
    if isinstance(source, Place):
        notes = ["a place to be filled" if source.name else "waits for scores", *filter(None, [source.note])]
        return JobBox(node.output, node.needs, "waiting", [node.rule, *notes], is_place=True)
    chosen = [
        one.name for ranking in plan.rankings if ranking.stage == source.given.get("stage") for one in ranking.chosen
    ]
    state = "failed" if source.problem else "done" if node.output.exists() else "waiting"
    notes = [_shortened(some_of(chosen[:1] if source.kind == "best" else chosen))] if chosen else []
    return JobBox(node.output, node.needs, state, [node.rule, *notes])


def _notes(job: Job, state: str, run_status: RunStatus) -> list[str]:
    if job.kind == "gate":
        return [f"{name} {bound}" for name, bound in job.owner.settings.require.items()]
    if job.kind == "fetch":
        return [job.argument]
    if isinstance(job.owner, Task):
        what = job.owner.settings.run[TARGET] if job.owner.settings.run else "a command"
        return [f"{state}, {what}", *metrics_text(run_status.of_task(job.owner).metrics, _MAX_NOTES)]
    if job.kind == "train" and job.owner.stops_at is None:
        return _training_notes(job.owner, state, run_status)
    return []


def _training_notes(stage: Stage, state: str, run_status: RunStatus) -> list[str]:
    status = run_status.of(stage)
    if not status.end:
        steps = next(
            f"{count:,} {unit}"
            for unit in ("epochs", "tokens", "steps", "until_step")
            if (count := getattr(stage.settings, unit)) is not None
        )
    elif status.step is None:
        steps = f"to step {status.end:,}"
    else:
        steps = f"step {status.step:,} of {status.end:,}"
    changes = changes_from_parent(stage, run_status.plan)
    notes = [f"{'diverged' if stage.diverged else state}, {steps}", *changes[:_MAX_NOTES]]
    if len(changes) > _MAX_NOTES:
        notes.append(f"and {len(changes) - _MAX_NOTES} more")
    return notes


def _shortened(note: str) -> str:
    note = " ".join(note.replace(" -> ", " → ").split())
    return note if len(note) <= _MAX_CHARACTERS else f"{note[: _MAX_CHARACTERS - 1]}…"


def job_edges(boxes: dict[Path, JobBox]) -> list[tuple[JobBox, JobBox]]:
    """Return the graph's edges, without those that a longer path implies."""
    sources = {output: [file for file in box.inputs if file in boxes] for output, box in boxes.items()}

    @functools.cache
    def ancestors(output: Path) -> frozenset[Path]:
        return frozenset(sources[output]).union(*map(ancestors, sources[output]))

    edges = []
    for output, box in boxes.items():
        implied = frozenset[Path]().union(*map(ancestors, sources[output]))
        edges += [(boxes[file], box) for file in sources[output] if file not in implied]
    return edges


def _inputs(job: Job) -> list[Path]:
    files = [*job.needs, *job.waits_for]
    if job.spec.makes_result and isinstance(job.owner, Stage) and job.owner.whole_stage:
        files.append(job.folder.store.folder(job.owner.whole_stage).checkpoint)
    return list(dict.fromkeys(files))


def mermaid(run_status: RunStatus) -> str:
    """The picture as Mermaid text."""
    boxes = job_boxes(run_status)
    names = {output: f"job{number}" for number, output in enumerate(boxes)}
    lines = ["flowchart TD"]
    for output, box in boxes.items():
        texts = map(_escaped_for_mermaid, box.lines)
        lines.append(f'    {names[output]}["{"<br/>".join(texts)}"]:::{box.state}')
    lines += [f"    {names[source.output]} --> {names[target.output]}" for source, target in job_edges(boxes)]
    lines += [f"    classDef {state} fill:{fill},stroke:{line},color:{INK}" for state, (fill, line) in COLOURS.items()]
    return "\n".join(lines) + "\n"


def _escaped_for_mermaid(text: str) -> str:
    return "".join(char if char.isalnum() or char in " ,.:_" else f"#{ord(char)};" for char in text)
