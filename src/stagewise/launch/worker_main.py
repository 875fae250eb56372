"""The command of one training process: python -m stagewise.launch.worker_main PLAN STAGE"""

import pkgutil
import sys

from stagewise.forking.client import run_in_fork

MAIN = "stagewise.launch.worker:main"

if __name__ == "__main__":
    run_in_fork(MAIN)
    sys.exit(pkgutil.resolve_name(MAIN)())
