"""The memory that each process adds under fsdp: from building and `init`, through saves, to the hand-off."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.measuring import BIN, Row, plan_of, run, verdict
from benchmarks.subjects import Deep
from stagewise.cli.projects import write_project


def _added(label: str, processes: int) -> dict[str, int]:
    """The most that a process of each job has added, in MB."""
    config = {
        "name": label,
        "model": {"_target_": "benchmarks.subjects.Deep", "label": label},
        "data": {"_target_": "benchmarks.subjects.points", "count": 16, "splits": {"test": None}},
        "loader": {"batch_size": 4, "micro_batch_size": 1},
        "loss": "torch.nn.CrossEntropyLoss",
        "optimizer": "torch.optim.AdamW",
        "trainer": {"strategy": "fsdp", "gradient_clip_val": 1},
        "validation": {"batch_size": 16},
        "resources": {"processes": processes},
        "stages": [
            {"name": "a", "steps": 2, "init": "base.safetensors"},
            {"name": "b", "steps": 2, "checkpoint": {"every_steps": 1}},
        ],
    }
    plan_of(config)
    added = {}
    for rule in ("train_a", "train_b", "validate_b"):
        run(BIN / "snakemake", "--cores", processes, "--", rule)
        files = list(Path().glob(f"added-{label}-*"))
        added[rule] = max(int(file.read_text()) for file in files) // 10**6
        for file in files:
            file.unlink()
    shutil.rmtree("results")
    return added


def rows() -> Iterator[Row]:
    write_project(Path.cwd())
    save_file(Deep().state_dict(), "base.safetensors")
    alone, sharded = _added("alone", 1), _added("sharded", 4)
    for rule, what in (
        ("train_a", "Memory that each of 4 processes adds under `fsdp`, 151M parameters, from `init`"),
        ("train_b", "The same after a hand-off, with a save in the background"),
    ):
        ratio = sharded[rule] / alone[rule]
        yield what, "one process", f"{ratio:.2f}x", f"{sharded[rule]}, {alone[rule]} MB", verdict(ratio, "≤ 0.4")
    ratio, figures = sharded["validate_b"] / alone["train_a"], f"{sharded['validate_b']}, {alone['train_a']} MB"
    yield "Memory that its validation job adds", "training on one process", f"{ratio:.2f}x", figures, ""
