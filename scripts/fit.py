from stagewise.data.fitting import fit_stage
from stagewise.workflow.jobs import job

with job() as this:
    fit_stage(this.stage)
