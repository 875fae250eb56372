from stagewise.checkpoints.publishing import publish_stage
from stagewise.workflow.jobs import job

with job() as this:
    publish_stage(this.stage)
