"""From a stage's start to its first step, after a resume. The late checkpoint is the early one, renumbered."""

import shutil
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial

from benchmarks.measuring import DEVICE, Row, interleaved, plan_of, ratio_row, runner_for
from stagewise.checkpoints import single_file
from stagewise.data import orders
from stagewise.store.folders import Store
from stagewise.training.control.stop_request import Interrupted
from stagewise.training.runner import StageRunner

EARLY, LATE = 10, 1_000_000


class UntilTen(StageRunner):
    def between_steps(self) -> None:
        self.controller.stop.requested = self.loop.step == EARLY
        super().between_steps()


class OneStep(StageRunner):
    def between_steps(self) -> None:
        self.arrived = time.perf_counter()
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
    checkpoint = single_file.load(folder.checkpoint_at(EARLY))

    def resume(step: int) -> float:
        shutil.rmtree(folder.checkpoints)
        checkpoint["global_step"] = checkpoint["stagewise"]["place"]["step"] = step
        single_file.save(checkpoint, folder.checkpoint_at(step))
        orders._shuffled_block.cache_clear()
        began = time.perf_counter()
        runner = train(OneStep)
        assert runner.loop.step == step + 1
        return runner.arrived - began

    times = interleaved({"late": partial(resume, LATE), "early": partial(resume, EARLY)}, 15).values()
    yield ratio_row("Resuming at step 1,000,000 of 100 million samples", "at step 10", *times, "s", "≤ 1.2")
    tracemalloc.start()
    resume(LATE)
    yield "Its peak in Python's and NumPy's memory", "", "", f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB", ""
    tracemalloc.stop()
