"""The command of one rank: python -m stagewise.launch.worker_main MODULE PLAN STAGE

It calls the module's `main`, in a fork if the run has a fork server.
"""

import pkgutil
import sys

from stagewise.forking.client import run_in_fork
from stagewise.runtime.imports import importing_libraries

if __name__ == "__main__":
    name = f"{sys.argv.pop(1)}:main"
    run_in_fork(name)
    with importing_libraries():
        main = pkgutil.resolve_name(name)
    sys.exit(main())
