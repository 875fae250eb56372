"""The last lines of a run: its metrics and where its results are, or why it stopped."""

import json
from collections.abc import Iterator
from pathlib import Path

from stagewise.config.choosing import BEST
from stagewise.config.schema.value_types import EVALUATED
from stagewise.errors import how_to_continue, some_of
from stagewise.jobs.graph import jobs_of
from stagewise.plan.stages import Plan
from stagewise.report.leaderboard import leaderboard, open_choices_text
from stagewise.report.status import metrics_text
from stagewise.store import locks
from stagewise.store.folders import Store
from stagewise.store.links import stage_link
from stagewise.store.task_folders import TaskFolder


def result_lines(store: Store, plan: Plan) -> Iterator[str]:
    stages = [stage for stage in plan.stages if stage.reaches_end and not stage.diverged]
    finalists = {stage.variant for stage in stages}
    tasks = [task for task in plan.tasks if task.variant in finalists or not task.variant]
    width = max((len(result.key) for result in (*stages, *tasks)), default=0)
    for stage in stages:
        folder = store.folder(stage.fingerprint)
        record = folder.record()
        columns = [f"step {record.step}" if record.state == "done" else "not finished"]
        files: dict[str, Path] = {split: folder.evaluation(stage, split) for split in EVALUATED}
        for label, request in stage.evaluation_requests.items():
            if request.step is None:  # evaluations of earlier steps are in the report
                files[label] = folder.further_evaluation(stage, request)
        for label, file in files.items():
            if file.exists() and (shown := metrics_text(json.loads(file.read_bytes())["metrics"])):
                columns.append(f"{label}: {', '.join(shown)}")
        yield f"{stage.key:{width}}  {'   '.join(columns)}"
    for task in tasks:
        paths = TaskFolder(store.folder(task.fingerprint))
        outcome = ", ".join(metrics_text(paths.metrics())) or "done"
        yield f"{task.key:{width}}  {outcome if paths.is_whole() else 'not finished'}"
    yield from _choice_lines(store, plan)
    yield f"Results are in {store.root / plan.name}/"


def _choice_lines(store: Store, plan: Plan) -> Iterator[str]:
    rows = leaderboard(plan)
    if diverged := [row.name for row in rows if row.outcome.startswith("diverged")]:
        yield f"Diverged: {some_of(diverged)}."
    if rows and rows[0].outcome == BEST:
        best = rows[0]
        drawn = ", ".join(f"{key} {value}" for key, value in best.values.items() if f"{key}=" not in best.name)
        folder = store.root / plan.name / BEST
        yield f"The best of {len(rows)} is {best.name}{drawn and f', with {drawn}'}. It is in {folder}/"
    yield from open_choices_text(plan)


def failure_lines(store: Store, plan: Plan) -> Iterator[str]:
    for job in jobs_of(store, plan):
        if job.kind != "train" and (error := job.error()):
            yield f"{job.rule} failed: {error}"
    for stage in {stage.fingerprint: stage for stage in reversed(plan.trained)}.values():
        record = store.folder(stage.fingerprint).record()
        if record.state == "failed" and not stage.diverged:
            yield f'Stage "{stage.key}" failed: {record.error}'
            yield f"Its log is {stage_link(store, plan, stage) / 'train.log'}."
        elif record.state == "interrupted":
            yield f'Stage "{stage.key}" was stopped at step {record.step or 0}. To resume, {how_to_continue()}.'
    for task in {task.fingerprint: task for task in reversed(plan.tasks)}.values():
        folder = store.folder(task.fingerprint)
        if folder.record().state == "running" and not locks.is_held(folder.lock):
            yield f"{task.title} was stopped, and its partial output is not used. To run it again, {how_to_continue()}."
    yield from (f"{choice.rule} failed: {choice.problem}" for choice in plan.choices if choice.problem)
    yield from open_choices_text(plan)
