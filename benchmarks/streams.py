"""How a shuffled Hugging Face stream scales with workers and processes."""

import itertools
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.measuring import CHECKOUT, Row, interleaved, plan_of, ratio_row, runner_for
from stagewise.launch.training_job import train_stage
from stagewise.store.folders import Store
from stagewise.store.job_context import JobContext
from stagewise.store.plans import save_plan

SHARDS, BUFFER = 16, 8
PROCESSES = 8
_seeds = itertools.count()


def _decoded(row: dict[str, int], seconds: float) -> dict[str, Any]:
    """Takes that much CPU time, and adds a byte to a file of the training process."""
    began = time.process_time()
    while time.process_time() - began < seconds:
        pass
    with Path(f"decoded-{os.environ.get('LOCAL_RANK', 0)}").open("ab") as file:  # data code sees RANK as 0
        file.write(b".")
    return {"inputs": [float(row["number"] % 7)] * 32}


def stream(seconds: float) -> Any:
    import datasets

    numbers = datasets.Dataset.from_dict({"number": range(100_000)}).to_iterable_dataset(num_shards=SHARDS)
    return numbers.map(partial(_decoded, seconds=seconds)).shuffle(seed=0, buffer_size=BUFFER)


def collate(rows: list[dict[str, Any]]) -> tuple[Tensor, Tensor]:
    return torch.tensor([row["inputs"] for row in rows]), torch.tensor([row["number"] % 10 for row in rows])


def _config(steps: int, seconds: float, workers: int, processes: int = 1) -> dict[str, Any]:
    return {
        "seed": next(_seeds),
        "model": {"_target_": "benchmarks.subjects.Timed", "kind": "mlp", "steps": steps},
        "data": {"_target_": "benchmarks.streams.stream", "seconds": seconds, "splits": {"validation": None}},
        "loader": {
            "batch_size": 32,
            "stream_shards": SHARDS,
            "workers": workers,
            "collate": "benchmarks.streams.collate",
        },
        "loss": "torch.nn.CrossEntropyLoss",
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 1e-3},
        "resources": {"processes": processes},
        "stages": [{"name": "a", "steps": steps}],
    }


def _samples_a_second(workers: int) -> float:
    (stage,) = plan_of(_config(steps=52, seconds=0.005, workers=workers)).stages
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    runner_for(stage).train()
    torch.set_num_threads(threads)
    return 32 * float(Path("speed").read_text())


def _most_decoded_by_a_process(steps: int) -> int:
    os.environ["PYTHONPATH"] = str(CHECKOUT)
    Path("decoded-0").unlink(missing_ok=True)
    plan = plan_of(_config(steps, seconds=0, workers=2, processes=PROCESSES))
    (stage,) = plan.stages
    output = Store().folder(stage.fingerprint).checkpoint
    train_stage(JobContext(Store(), stage, output, plan_file=save_plan(Store(), plan)))
    return max(Path(f"decoded-{rank}").stat().st_size for rank in range(PROCESSES))


def rows() -> Iterator[Row]:
    speeds = interleaved({"two": partial(_samples_a_second, 2), "one": partial(_samples_a_second, 1)}, rounds=5)
    what = "Samples a second from a stream at 5 ms each, 2 workers"
    yield ratio_row(what, "1 worker", speeds["two"], speeds["one"], "samples/s", "≥ 1.7")
    steps = 200
    what = f"Samples that the busiest of {PROCESSES} processes decodes"
    yield ratio_row(
        what, "its share", [_most_decoded_by_a_process(steps)], [steps * 32 / PROCESSES], "samples", "≤ 1.2"
    )
