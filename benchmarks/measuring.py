"""Interleaved rounds, and their ratios."""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import Store
from stagewise.training.control.interruptions import StopRequest
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.runner import StageRunner
from stagewise.workflow.planning import read_plan

CHECKOUT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Row = tuple[str, str, str, str, str]


def interleaved(contestants: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """The order turns round each time, so that a drift of the machine favours nobody."""
    results: dict[str, list[Any]] = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            results[name].append(contestants[name]())
    return results


def ratio_row(
    what: str,
    beside: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    unit: str,
    target: str = "",
    *,
    confidence: bool = False,
) -> Row:
    """`target` is like "≥ 0.95" or "≤ 2". `confidence` gives the median's 95% interval, and not the range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    median = statistics.median(ratios)
    figures = f"{_short(statistics.median(ours))}, {_short(statistics.median(theirs))} {unit}"
    low, high = _interval_of_median(ratios) if confidence else (min(ratios), max(ratios))
    spread = f"{'95%: ' if confidence else ''}{low:.2f} to {high:.2f}"
    return what, beside, f"{median:.2f}x ({spread})", figures, verdict(median, target)


def _interval_of_median(values: Sequence[float]) -> tuple[float, float]:
    """By the sign test, which assumes no distribution. It needs at least six values."""
    count, left_out = len(values), 0
    while sum(math.comb(count, below) for below in range(left_out + 2)) / 2**count <= 0.025:
        left_out += 1
    return sorted(values)[left_out], sorted(values)[-1 - left_out]


def _short(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def verdict(value: float, target: str) -> str:
    if not target:
        return ""
    bound = float(target.split()[1])
    return f"{target}: {'met' if (value >= bound if target[0] == '≥' else value <= bound) else 'MISSED'}"


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run(*words: object, cwd: Path | None = None) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=cwd, env=ENVIRONMENT)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout + done.stderr


def plan_of(config: Mapping[str, Any]) -> Plan:
    Path("config").mkdir(exist_ok=True)
    Path("config/config.yaml").write_text(yaml.safe_dump(dict(config)))
    return read_plan(Store())


def runner_for(stage: Stage, runner_class: type[StageRunner] = StageRunner) -> StageRunner:
    """A runner that trains the stage in this process."""
    return runner_class(Store().folder(stage.fingerprint), stage, ProcessGroup.alone(stage.settings), StopRequest())
