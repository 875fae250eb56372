"""`make bench-cluster`: a range of nodes beside each fixed size, while other users' jobs come and go.

Each contestant has a sandbox of four nodes, and all meet the same pattern. Steps sleep, so the sandboxes run at once.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import yaml
from torch import Tensor, nn

from benchmarks.measuring import BIN, CHECKOUT, ENVIRONMENT, verdict
from stagewise.cli.projects import write_project

NODES, MICRO_BATCHES, STEPS = 4, 12, 750
_SECONDS_OF_A_MICRO_BATCH = 0.1
_SECONDS_OF_A_PHASE = (90, 150)
_SECONDS_BETWEEN_STARTS = 20  # so that their processes seldom start at the same time
_RANGE = "range"


class Sleeper(nn.Linear):
    def __init__(self) -> None:
        super().__init__(32, 10)

    def forward(self, inputs: Tensor) -> Tensor:
        time.sleep(_SECONDS_OF_A_MICRO_BATCH)
        return super().forward(inputs)


def pattern(seed: int) -> Iterator[tuple[list[str], float]]:
    """Yield the nodes that others hold, and for how long. They hold 0, 1, 2 and 3 equally often."""
    draw, names, busy = random.Random(seed), [f"n{number + 1}" for number in range(NODES)], []
    while True:
        for count in draw.sample(range(NODES), NODES):
            free = [name for name in names if name not in busy]
            busy = draw.sample(busy, count) if count < len(busy) else busy + draw.sample(free, count - len(busy))
            yield busy, draw.uniform(*_SECONDS_OF_A_PHASE)


def _replay(size: str, seed: int) -> None:
    """Within a sandbox. Writes the seconds from the command to its end."""
    write_project(Path())
    config = {
        "name": "bench",
        "model": "benchmarks.elastic.Sleeper",
        "data": {"_target_": "benchmarks.subjects.points", "count": 1200, "splits": {"validation": None, "test": None}},
        "loader": {"batch_size": MICRO_BATCHES, "micro_batch_size": 1},
        "loss": "torch.nn.CrossEntropyLoss",
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.01},
        "resources": {"nodes": {"min": 1, "max": NODES} if size == _RANGE else int(size), "slurm_extra": "--exclusive"},
        "stages": [{"name": "a", "steps": STEPS}],
    }
    Path("config/config.yaml").write_text(yaml.safe_dump(config))
    jobs: dict[str, str] = {}
    run, began = None, time.time()
    for busy, seconds in pattern(seed):
        for name in jobs.keys() - busy:
            subprocess.run(["scancel", jobs.pop(name)], check=True)
        for name in set(busy) - jobs.keys():
            options = ["--parsable", "--partition=urgent", "--exclusive", f"--nodelist={name}", "--output=/dev/null"]
            jobs[name] = subprocess.check_output(["sbatch", *options, "--wrap=sleep 1d"], text=True).strip()
        run = run or subprocess.Popen([BIN / "snakemake", "train_a", "--profile", "slurm"])
        phase_ends = time.time() + seconds
        while time.time() < phase_ends:
            record = Path("results/bench/a/stage.json")
            if record.exists() and json.loads(record.read_bytes())["state"] == "done":
                Path("seconds").write_text(str(time.time() - began))
                return
            if run.poll():
                sys.exit(f"The run on {size} nodes has failed.")
            time.sleep(0.5)


def main(seed: int) -> None:
    sizes, root = [_RANGE, *map(str, range(1, NODES + 1))], Path(tempfile.mkdtemp(prefix="stagewise-bench-"))
    runs, began, times = {}, {}, {}
    for size in sizes:
        (root / size).mkdir()
        command = [
            CHECKOUT / "tests/cluster/slurm-sandbox",
            sys.executable,
            "-m",
            "benchmarks.elastic",
            str(seed),
            size,
        ]
        with (root / size / "log").open("w") as log:
            environment = {
                **ENVIRONMENT,
                "SLURM_SANDBOX_NODES": str(NODES),
                "SLURM_SANDBOX_DIR": str(root / size / "slurmd"),
            }
            runs[size] = subprocess.Popen(command, cwd=root / size, env=environment, stdout=log, stderr=log)
        began[size] = time.time()
        time.sleep(_SECONDS_BETWEEN_STARTS)
    while runs:
        time.sleep(1)
        best = min((seconds for size, seconds in times.items() if size != _RANGE), default=float("inf"))
        for size, run in list(runs.items()):
            if run.poll() is not None:
                times[size] = float((root / size / "seconds").read_text())
            elif size == _RANGE or time.time() - began[size] < best + _SECONDS_BETWEEN_STARTS:
                continue
            runs.pop(size).kill()  # it can no longer be the best
    print(
        "Busy nodes:",
        ", ".join(f"{len(busy)} for {seconds:.0f} s" for busy, seconds in itertools.islice(pattern(seed), 8)),
    )
    for size in sizes:
        print(f"{size}: {times[size]:.0f} s" if size in times else f"{size}: slower")
    ratio = times.pop(_RANGE) / min(times.values())
    print(f"The range takes {ratio:.2f}x the time of the best fixed size. {verdict(ratio, '≤ 0.7')}. Logs: {root}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        _replay(sys.argv[2], int(sys.argv[1]))
    else:
        main(int(sys.argv[1]))
