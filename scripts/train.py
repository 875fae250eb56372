import sys

from stagewise.jobs.command_line import job
from stagewise.launch.training_job import train_stage

with job() as this:
    sys.exit(train_stage(this.stage, this.plan_file, this.threads, this.slurm_job))
