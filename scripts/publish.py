from stagewise.jobs.command_line import job
from stagewise.jobs.publish import publish_stage

with job() as this:
    publish_stage(this.stage)
