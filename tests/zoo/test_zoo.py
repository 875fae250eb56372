"""The zoo can fail: each of its comparisons finds a fault that is put into Stagewise on purpose."""

import os
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 (which each fork would import)
from safetensors.torch import load_file, save_file

pytest.importorskip("peft")

from stagewise.training.checks.division_check import DivisionCheck
from stagewise.training.losses import step_loss
from stagewise.training.optim import optimizer_building, optimizer_state
from stagewise.weights import conversion
from zoo import subjects
from zoo.outcomes import Outcome, is_good

pytestmark = pytest.mark.slow


def faster_on(rank):
    """Makes an optimizer's rate 1% too large, in one process or in all."""
    build = optimizer_building.build

    def faulty(spec, parameters):
        is_hit = rank in (None, os.environ.get("RANK"))
        return build({**spec, "lr": spec["lr"] * (1.01 if is_hit else 1)}, parameters)

    return optimizer_building, "build", faulty


def swapped_rows():
    write = conversion.safetensors_writer.write_file

    def faulty(tensors, path, *rest):
        write(tensors, path, *rest)
        save_file({key: value.flip(0) for key, value in load_file(path).items()}, path)

    return conversion.safetensors_writer, "write_file", faulty


FAULTS = {
    "straight": ("optimizer/SGD", faster_on(None)),
    "exported": ("optimizer/SGD", swapped_rows()),
    "killed": ("optimizer/SGD", (optimizer_state, "resume", lambda *_: None)),
    "on_two_processes": ("optimizer/SGD", faster_on("1")),
    "divided: model": ("causal/llama", (step_loss, "counts_of", lambda terms: dict.fromkeys(terms, 1))),
    "divided: its samples see each other": ("image/resnet", (DivisionCheck, "_note", lambda *_: None)),
}


@pytest.mark.parametrize("finding", FAULTS)
def test_a_deliberate_fault_is_found(finding, monkeypatch):
    subject, fault = FAULTS[finding]
    monkeypatch.setattr(*fault)
    outcome = subjects.examine(subject, Path("subject").resolve())
    assert outcome.verdict == "failed"
    assert outcome.reason.startswith(finding)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"passed": 19, "refused": 1, "skipped": 9}, True),
        ({"passed": 18, "refused": 1}, False),
        ({"passed": 99, "failed": 1}, False),
        ({"skipped": 1}, False),
    ],
)
def test_the_whole_zoo_needs_no_failure_and_few_refusals(counts, expected):
    outcomes = {f"{verdict}/{n}": Outcome(verdict) for verdict, count in counts.items() for n in range(count)}
    assert is_good(outcomes, is_whole=True) == expected
