"""What a ramp of the data costs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Row, interleaved, plan_of, ratio_row, runner_for
from benchmarks.steps import TRANSFORMER_STEPS, transformer

_ROUNDS = 21


def _speed(ramps: dict[str, Any]) -> float:
    config = transformer(TRANSFORMER_STEPS)
    members = {name: {**config["data"], "_target_": "benchmarks.subjects.MaskedText"} for name in "ab"}
    config["data"] = {"_target_": "stagewise.Mix", "datasets": members, "weights": {"a": 1, "b": 1}}
    config["loader"]["workers"] = 1
    (stage,) = plan_of({**config, "ramps": ramps}).stages
    runner_for(stage).train()
    return float(Path("speed").read_text())


def rows() -> Iterator[Row]:
    ramps = {"data.weights.b": {0: 1, 1000: 3}, "data.datasets.a.masked": {0: 0.0, 1000: 0.5}}
    speeds = interleaved({"ramped": lambda: _speed(ramps), "fixed": lambda: _speed({})}, _ROUNDS)
    what = "Steps a second, with a Mix's weight and a dataset's attribute ramped"
    yield ratio_row(what, "the same without ramps", *speeds.values(), "steps/s", "≥ 0.97", confidence=True)
