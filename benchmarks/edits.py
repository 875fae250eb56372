"""What it costs to know a result's code and data."""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import by_hand
from benchmarks.measuring import BIN, Row, interleaved, plan_of, ratio_row, run, verdict
from benchmarks.steps import transformer
from benchmarks.subjects import WARM_UP
from benchmarks.workflow import ONE_RULE, timed_snakemake
from stagewise.cli.projects import write_project
from stagewise.launch.processes import Outcome
from stagewise.launch.training_job import attempt
from stagewise.provenance import watching
from stagewise.store.folders import Store
from stagewise.training.control.interruptions import StopRequest
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.runner import run_stage

_SOURCE_FILES, _IMPORTED, _DATA_FILES = 2000, 200, 100_000
_STEPS, _SAMPLE_FILES = 80, 5000
_MODULE = "".join(f"def function_{number}(x):\n    return x * {number} + len(str(x))\n\n\n" for number in range(40))
_WITH_FOLDER = "\n\ndef with_folder(folder, split, size):\n    return Shapes(split, size)\n"
_CONFIG = """
model: models.ConvNet
data: {{_target_: shapes.with_folder, folder: {folder}, size: 12}}
loader: {{batch_size: 64}}
loss: torch.nn.CrossEntropyLoss
optimizer: {{_target_: torch.optim.AdamW, lr: 1e-2}}
stages: [{{name: a, steps: 5}}, {{name: b, steps: 5}}]
"""


def _finished_project(name: str, data_files: int) -> Path:
    """Its model imports a tenth of its source files."""
    write_project(Path(name))
    with chdir(name):
        for number in range(_SOURCE_FILES):
            file = Path(f"library/part_{number // 100}/module_{number}.py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"NUMBER = {number}\n{_MODULE}")
        imports = "".join(f"import library.part_{number // 100}.module_{number}\n" for number in range(_IMPORTED))
        Path("models.py").write_text(Path("models.py").read_text() + imports)
        Path("shapes.py").write_text(Path("shapes.py").read_text() + _WITH_FOLDER)
        for number in range(data_files):
            os.makedirs(f"pictures/{number // 1000}", exist_ok=True)  # noqa: PTH103
            Path(f"pictures/{number // 1000}/{number}.txt").write_text(str(number))
        Path("config/config.yaml").write_text(_CONFIG.format(folder="pictures"))
        run(BIN / "snakemake", "--cores", 2)
    return Path(name)


def _idle_rows() -> Iterator[Row]:
    Path("Snakefile").write_text(ONE_RULE)
    run(BIN / "snakemake", "--cores", 2)
    folders = {
        "plain": Path(),
        "sources": _finished_project("sources", 1),
        "data": _finished_project("data", _DATA_FILES),
    }
    times = interleaved(
        {name: lambda at=at: timed_snakemake(at, says="Nothing to be done") for name, at in folders.items()}, 9
    )
    what = f"`snakemake` with nothing to do, {_SOURCE_FILES:,} source files"
    yield ratio_row(what, "a one-rule Snakefile", times["sources"], times["plain"], "s", "≤ 1.3")
    more = [with_data - without for with_data, without in zip(times["data"], times["sources"], strict=True)]
    median = statistics.median(more)
    figures = f"{statistics.median(times['data']):.3g}, {statistics.median(times['sources']):.3g} s"
    spread = f"{median:.2f} s more ({min(more):.2f} to {max(more):.2f})"
    yield (
        f"The same with a folder of {_DATA_FILES:,} files",
        "the same without",
        spread,
        figures,
        verdict(median, "≤ 3"),
    )


def _recording_rows() -> Iterator[Row]:
    """Steps scatter by far more than a hundredth, so the hook's own time is taken, in the real steps."""
    for number in range(_SAMPLE_FILES):
        Path(f"samples/{number % 10}").mkdir(parents=True, exist_ok=True)
        Path(f"samples/{number % 10}/{number}.bin").write_bytes(os.urandom(by_hand.CONTEXT + 1))
    in_memory = transformer(_STEPS)
    from_files = {
        **transformer(_STEPS),
        "data": {"_target_": "benchmarks.subjects.SampleFiles", "count": _SAMPLE_FILES},
    }
    for what, config in (("the demo's transformer", in_memory), ("the same from a file for each sample", from_files)):
        Path("benchmark.json").write_text(json.dumps(config))
        measured = [
            json.loads(run(sys.executable, "-m", "benchmarks.edits", seed).splitlines()[-1]) for seed in range(5)
        ]
        shares = [100 * in_hook / step for in_hook, step in measured]
        median = statistics.median(shares)
        figures = ", ".join(f"{1000 * statistics.median(times):.3g}" for times in zip(*measured, strict=True))
        spread = f"{median:.2f}% ({min(shares):.2f} to {max(shares):.2f})"
        yield f"Recording in a step of {what}", "the step", spread, f"{figures} ms", verdict(median, "≤ 1")


def _time_the_hook(seed: int) -> None:
    """Print the seconds that a step spends in the audit hook, and those of the whole step."""
    hook, calls = watching._audit, []

    def timed(event: str, arguments: tuple[object, ...]) -> None:
        began = time.perf_counter()
        hook(event, arguments)
        calls.append((began, time.perf_counter()))

    watching._audit = timed
    times: list[float] = []
    register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter()))
    config = json.loads(Path("benchmark.json").read_text())
    (stage,) = plan_of({**config, "version": f"{config['seed']} {seed}"}).stages

    def train(lock: object) -> Outcome:
        run_stage(Store(), stage, ProcessGroup.alone(stage.settings), StopRequest())
        return Outcome()

    attempt(Store().folder(stage.fingerprint), stage, train)
    first, last, steps = times[WARM_UP], times[-1], len(times) - 1 - WARM_UP
    in_hook = sum(ended - began for began, ended in list(calls) if first < began < last)
    print(json.dumps([in_hook / steps, (last - first) / steps]))


def rows() -> Iterator[Row]:
    yield from _idle_rows()
    yield from _recording_rows()


if __name__ == "__main__":
    _time_the_hook(int(sys.argv[1]))
