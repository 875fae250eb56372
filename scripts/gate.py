from stagewise.evaluation.gates import check_gate
from stagewise.workflow.jobs import job

with job() as this:
    check_gate(this.stage)
