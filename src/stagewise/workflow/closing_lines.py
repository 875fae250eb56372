"""The last lines of a run: its metrics and where its results are, or why it stopped."""

import json
from collections.abc import Iterator

from stagewise.config.schema.value_types import EVALUATED
from stagewise.errors import carry_on
from stagewise.jobs.graph import jobs_of
from stagewise.plan.stages import Plan
from stagewise.report.status import metrics_text
from stagewise.store.folders import Store
from stagewise.store.links import stage_link


def result_lines(store: Store, plan: Plan) -> Iterator[str]:
    width = max(len(stage.key) for stage in plan.stages)
    for stage in plan.stages:
        folder = store.folder(stage.fingerprint)
        record = folder.record()
        columns = [f"step {record.step}" if record.state == "done" else "not finished"]
        for split in EVALUATED:
            file = folder.evaluation(stage, split)
            if file.exists() and (shown := metrics_text(json.loads(file.read_bytes())["metrics"])):
                columns.append(f"{split}: {', '.join(shown)}")
        yield f"{stage.key:{width}}  {'   '.join(columns)}"
    yield f"Results are in {store.root / plan.name}/"


def failure_lines(store: Store, plan: Plan) -> Iterator[str]:
    for job in jobs_of(store, plan):
        if job.kind != "train" and (error := job.error()):
            yield f"{job.rule} failed: {error}"
    for stage in {stage.fingerprint: stage for stage in reversed(plan.stages)}.values():
        record = store.folder(stage.fingerprint).record()
        if record.state == "failed":
            yield f'Stage "{stage.key}" failed: {record.error}'
            yield f"Its log is {stage_link(store, plan, stage) / 'train.log'}."
        elif record.state == "interrupted":
            yield f'Stage "{stage.key}" was stopped at step {record.step or 0}. To carry on, {carry_on()}.'
