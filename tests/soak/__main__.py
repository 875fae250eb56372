"""`make soak` and `make soak-local`. The folder with all logs stays if the soak fails."""

import argparse
import shutil
import tempfile
import time
from collections import Counter
from contextlib import chdir

from stagewise.forking.starting import start_server

parser = argparse.ArgumentParser(prog="python -m soak")
parser.add_argument("where", choices=["cluster", "local"])
parser.add_argument("count", type=int, help="of disturbances")
parser.add_argument("seed", type=int)
given = parser.parse_args()

start_server(["PATH"], ["stagewise.training.state.shard_writer"])  # which outlasts the kills, and so saves time
from soak import cluster, local  # noqa: E402 (they note the environment)

folder, began = tempfile.mkdtemp(prefix="stagewise-soak-"), time.monotonic()
with chdir(folder):
    counts = (cluster if given.where == "cluster" else local).soak(given.count, given.seed)
shutil.rmtree(folder)
print(f"The same bits after {counts.total()} disturbances, in {(time.monotonic() - began) / 60:.0f} minutes.")
for side in (0, 1):
    totals = Counter()
    for key, count in counts.items():
        totals[key[side]] += count
    print(", ".join(f"{name}: {count}" for name, count in totals.most_common() if name))
