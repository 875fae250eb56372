from stagewise.evaluation.splits import evaluate_stage
from stagewise.workflow.jobs import job

with job() as this:
    evaluate_stage(this.stage, "test")
