"""Runs one job: job.py --kind=KIND PLAN [STAGE [ARGUMENT]]"""

import pkgutil
import sys

from stagewise.forking.client import run_in_fork

MAIN = "stagewise.jobs.command_line:main"

if __name__ == "__main__":  # and not a child that `multiprocessing` has spawned
    if "--kind=task" not in sys.argv:  # a task imports what it likes, and may set the libraries up first
        run_in_fork(MAIN)
    pkgutil.resolve_name(MAIN)()
