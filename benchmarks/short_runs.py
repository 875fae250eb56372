"""A short run from its command to its result, beside the one Lightning script that it replaces."""

import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.measuring import BIN, CHECKOUT, ENVIRONMENT, Row, interleaved, ratio_row, run, seconds
from benchmarks.stock_script import FIRST_STEP, KILL_AT, RATES, STEPS

CONFIG = {
    "name": "short",
    "model": "benchmarks.stock_script.Perceptron",
    "data": "benchmarks.stock_script.points",
    "loader": {"batch_size": 32},
    "loss": "torch.nn.CrossEntropyLoss",
    "optimizer": "torch.optim.AdamW",
    "callbacks": ["benchmarks.stock_script.Witness"],
    "checkpoint": {"every_steps": 100},
    "stages": [{"name": f"s{at}", "steps": STEPS, "optimizer": {"lr": rate}} for at, rate in enumerate(RATES)],
}
COMMANDS = {
    "ours": (BIN / "snakemake", "--cores", "2", "-s", CHECKOUT / "Snakefile"),
    "theirs": (BIN / "python", "-m", "benchmarks.stock_script"),
}


def _clear() -> None:
    for folder in ("results", ".snakemake", "script"):
        shutil.rmtree(folder, ignore_errors=True)


def _whole(side: str) -> float:
    _clear()
    return seconds(lambda: run(*COMMANDS[side]))


def _to_first_step(side: str) -> float:
    _clear()
    options = {"env": {**ENVIRONMENT, KILL_AT: str(STEPS + 150)}, "capture_output": True, "start_new_session": True}
    assert subprocess.run(COMMANDS[side], **options).returncode == -signal.SIGKILL
    FIRST_STEP.unlink()
    began = time.time()
    run(*COMMANDS[side])
    arrived, step = FIRST_STEP.read_text().split()
    assert int(step) == STEPS + 100
    return float(arrived) - began


def rows() -> Iterator[Row]:
    Path("config").mkdir()
    Path("config/config.yaml").write_text(yaml.safe_dump(CONFIG))
    whole = interleaved({side: lambda side=side: _whole(side) for side in COMMANDS}, 5).values()
    what = "Three stages of 200 quick steps, from the command to the test result"
    yield ratio_row(what, "one stock Lightning script", *whole, "s", "≤ 1.6")
    resumes = interleaved({side: lambda side=side: _to_first_step(side) for side in COMMANDS}, 3).values()
    yield ratio_row("From the command to the first step, after a kill", "that script's resume", *resumes, "s", "≤ 1.5")
