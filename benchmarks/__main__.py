import argparse
import logging
import os
import platform
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

import torch

from benchmarks import (
    checks,
    crowding,
    edits,
    files,
    memory,
    objectives,
    processes,
    ramps,
    remotes,
    resuming,
    saving,
    short_runs,
    steps,
    streams,
    tables,
    workflow,
)
from benchmarks.measuring import DEVICE

SUITES = {
    "short": short_runs,
    "steps": steps,
    "ramps": ramps,
    "objectives": objectives,
    "crowding": crowding,
    "processes": processes,
    "memory": memory,
    "streams": streams,
    "tables": tables,
    "saving": saving,
    "files": files,
    "resuming": resuming,
    "remotes": remotes,
    "workflow": workflow,
    "edits": edits,
    "checks": checks,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("only", nargs="*", help=f"any of: {', '.join(SUITES)}")
chosen = parser.parse_args().only or list(SUITES)
if unknown := set(chosen) - SUITES.keys():
    parser.error(f"{min(unknown)} is none of: {', '.join(SUITES)}")

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
info = Path("/proc/cpuinfo").read_text().splitlines()
processor = next((line.partition(": ")[2] for line in info if line.startswith("model name")), platform.machine())
device = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU"
print(f"{os.cpu_count()} cores of {processor}, {device}, torch {torch.__version__}\n")
print("| What | Beside | Median (range) | Ours, theirs | Target |\n|---|---|---|---|---|", flush=True)
for name in chosen:
    # On the checkout's disk, as a temporary folder may be in memory.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as folder, chdir(folder):
        for row in SUITES[name].rows():
            print(f"| {' | '.join(row)} |", flush=True)
