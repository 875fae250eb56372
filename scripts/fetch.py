from stagewise.checkpoints.fetching import fetch
from stagewise.workflow.jobs import job

with job() as this:
    fetch(this.argument)
