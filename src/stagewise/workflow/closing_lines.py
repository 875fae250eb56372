"""The last lines of a run: its metrics and where its results are, or why it stopped."""

import json
from collections.abc import Iterator

from stagewise.errors import carry_on
from stagewise.jobs.graph import jobs_of
from stagewise.plan.stages import Plan
from stagewise.report.status import metrics_text
from stagewise.store.folders import RESULTS, StageFolder
from stagewise.store.links import EVALUATED, evaluation_file, stage_link


def result_lines(plan: Plan) -> Iterator[str]:
    width = max(len(stage.key) for stage in plan.stages)
    for stage in plan.stages:
        record = StageFolder(stage.fingerprint).record()
        columns = [f"step {record.step}" if record.state == "done" else "not finished"]
        for split in EVALUATED:
            if (file := evaluation_file(stage, split)).exists():
                shown = metrics_text(json.loads(file.read_bytes())["metrics"])
                columns += [f"{split}: {', '.join(shown)}"] if shown else []
        yield f"{stage.key:{width}}  {'   '.join(columns)}"
    yield f"Results are in {RESULTS / plan.name}/"


def failure_lines(plan: Plan) -> Iterator[str]:
    for job in jobs_of(plan):
        if job.kind != "train" and (error := job.error()):
            yield f"{job.rule} failed: {error}"
    for stage in {stage.fingerprint: stage for stage in reversed(plan.stages)}.values():
        record = StageFolder(stage.fingerprint).record()
        if record.state == "failed":
            yield f'Stage "{stage.key}" failed: {record.error}'
            yield f"Its log is {stage_link(plan, stage) / 'train.log'}."
        elif record.state == "interrupted":
            yield f'Stage "{stage.key}" was stopped at step {record.step or 0}. To carry on, {carry_on()}.'
