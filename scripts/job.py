"""Runs one job: job.py --kind=KIND PLAN [STAGE [ARGUMENT]]"""

import pkgutil
import sys

from stagewise.forking.client import run_in_fork

MAIN = "stagewise.jobs.command_line:main"

if __name__ == "__main__":  # false in a child that `multiprocessing` spawns
    if "--kind=task" not in sys.argv:  # a task may configure libraries before it imports them
        run_in_fork(MAIN)
    pkgutil.resolve_name(MAIN)()
