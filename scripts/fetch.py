from stagewise.jobs.command_line import job
from stagewise.weights.sources.fetching import fetch

with job() as this:
    fetch(this.argument)
