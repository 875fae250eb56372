import sys

from stagewise.training.launch import train_stage
from stagewise.workflow.jobs import job

with job() as this:
    sys.exit(train_stage(this.stage, this.plan_file, this.threads, this.slurm_job))
