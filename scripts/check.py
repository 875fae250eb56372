from stagewise.jobs.check import check_plan
from stagewise.jobs.command_line import job

with job("check") as this:
    check_plan(this.plan)
