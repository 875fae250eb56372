from stagewise.training.checking import check_plan
from stagewise.workflow.jobs import job

with job("check") as this:
    check_plan(this.plan)
