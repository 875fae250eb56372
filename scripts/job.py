"""Runs one job: job.py --kind=KIND PLAN [STAGE [ARGUMENT]]

The other files here are links to this one. A run that an earlier release started calls them, without --kind.
"""

from stagewise.jobs.command_line import main

main()
