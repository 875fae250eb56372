from stagewise.checkpoints.conversion import convert_stage
from stagewise.workflow.jobs import job

with job() as this:
    convert_stage(this.stage)
