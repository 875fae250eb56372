from stagewise.jobs.command_line import job
from stagewise.report.page import write_report

with job("report") as this:
    write_report(this.plan)
