from stagewise.checkpoints.conversion import export_stage
from stagewise.workflow.jobs import job

with job() as this:
    export_stage(this.stage)
