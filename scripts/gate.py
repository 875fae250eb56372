from stagewise.jobs.command_line import job
from stagewise.jobs.gate import check_gate

with job() as this:
    check_gate(this.stage)
