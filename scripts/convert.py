from stagewise.jobs.command_line import job
from stagewise.weights.conversion import convert_stage

with job() as this:
    convert_stage(this.stage)
