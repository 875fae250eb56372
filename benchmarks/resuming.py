"""From a stage's start to its first step, after a resume. The checkpoints are one of step 10, renumbered."""

import shutil
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measuring import DEVICE, Row, interleaved, plan_of, ratio_row, runner_for, verdict
from stagewise.checkpoints.storage import load_checkpoint, save_checkpoint
from stagewise.data import orders
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.store.metrics_table import hidden_copy
from stagewise.training.control.interruptions import Interrupted
from stagewise.training.runner import StageRunner

EARLY, LATE = 1000, 1_000_000
FIRST = 10


class UntilTen(StageRunner):
    def between_steps(self) -> None:
        self.controller.stop.requested = self.loop.step == FIRST
        super().between_steps()


class OneStep(StageRunner):
    def between_steps(self) -> None:
        self.arrived = time.perf_counter()
        self.checkpointer.save(wait=True)
        self.saved = time.perf_counter()
        raise Interrupted


def rows() -> Iterator[Row]:
    config = {
        "model": {"_target_": "benchmarks.subjects.Timed", "kind": "mlp", "steps": 0},
        "data": "benchmarks.subjects.Endless",
        "loader": {"batch_size": 64},
        "loss": "torch.nn.CrossEntropyLoss",
        "optimizer": "torch.optim.AdamW",
        "resources": {"gpus": int(DEVICE == "cuda")},
        "stages": [{"name": "a", "steps": 2 * LATE}],
    }
    (stage,) = plan_of(config).stages
    folder = Store().folder(stage.fingerprint)

    def train(kind: type[StageRunner]) -> StageRunner:
        runner = runner_for(stage, kind)
        try:
            runner.train()
        except Interrupted:
            return runner
        raise RuntimeError("The stage did not stop.")

    train(UntilTen)
    checkpoint = load_checkpoint(folder.checkpoint_at(FIRST))
    for count in (EARLY, LATE):
        lines = (f"{step},{1 / step!r},{0.001 / step!r},0\n" for step in range(1, count + 1))
        Path(f"{count}.csv").write_text("step,loss,lr,epoch\n" + "".join(lines))

    def resume(step: int) -> tuple[float, float]:
        """The seconds to the first step, and those of a save after it."""
        shutil.rmtree(folder.checkpoints)
        for table in (folder.metrics, hidden_copy(folder.metrics)):
            shutil.copyfile(f"{step}.csv", table)
            atomic.sync(table)
        checkpoint["global_step"] = checkpoint["stagewise"]["place"]["step"] = step
        save_checkpoint(checkpoint, folder.checkpoint_at(step))
        orders._shuffled_block.cache_clear()
        began = time.perf_counter()
        runner = train(OneStep)
        assert runner.loop.step == step + 1
        return runner.arrived - began, runner.saved - runner.arrived

    def peak(step: int) -> float:
        tracemalloc.start()
        resume(step)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        return megabytes

    found = interleaved({"late": partial(resume, LATE), "early": partial(resume, EARLY)}, 15).values()
    resumes, saves = ([[times[which] for times in side] for side in found] for which in (0, 1))
    what = "Resuming after a million logged steps, in 100 million samples"
    yield ratio_row(what, "after a thousand", *resumes, "s", "≤ 1.2")
    yield ratio_row("Saving there", "after a thousand", *saves, "s", "≤ 1.2")
    late, early = peak(LATE), peak(EARLY)
    figures = f"{late - early:+.1f} MB", f"{late:.1f}, {early:.1f} MB", verdict(late - early, "≤ 100 MB")
    yield "The peak of both, in Python's and NumPy's memory", "after a thousand", *figures
