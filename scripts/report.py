from stagewise.report.page import write_report
from stagewise.workflow.jobs import job

with job("report") as this:
    write_report(this.plan)
