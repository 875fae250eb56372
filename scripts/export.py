from stagewise.jobs.command_line import job
from stagewise.weights.conversion import export_stage

with job() as this:
    export_stage(this.stage)
