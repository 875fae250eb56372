"""Two processes beside hand-written loops. The same pair runs all rounds: python -m benchmarks.processes."""

import json
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from benchmarks import by_hand, steps
from benchmarks.measuring import BIN, Row, interleaved, plan_of, ratio_row, run
from stagewise.config.schema.settings import Settings
from stagewise.launch.commands import reserved_port
from stagewise.store.folders import Store
from stagewise.training.control.interruptions import StopRequest
from stagewise.training.parallel.process_group import ProcessGroup, _sched_batch
from stagewise.training.parallel.sharded_tensors import local
from stagewise.training.runner import StageRunner

STEPS = 60
ROUNDS = int(os.environ.get("ROUNDS", 15))
RESOURCES = {"gpus": 2} if torch.cuda.device_count() >= 2 else {"processes": 2}
STRATEGIES = os.environ.get("STRATEGIES", "ddp zero fsdp").split()
LOOPS = {name: loop for name, loop in [("ddp", "DDP"), ("fsdp", "FSDP2")] if name in STRATEGIES}
SHARDED = [name for name in STRATEGIES if name != "ddp"]
SAVED_MEGABYTES = 40  # 10 million parameters


def rows() -> Iterator[Row]:
    with reserved_port() as port:
        launcher = (BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python")
        run(*launcher, "env", f"MASTER_PORT={port}", BIN / "python", "-m", "benchmarks.processes")
    found = json.loads(Path("results.json").read_text())

    def row(what: str, beside: str, ours: str, theirs: str, target: str = "") -> Row:
        return ratio_row(what, beside, found[ours], found[theirs], "steps/s", target, confidence=True)

    for name, library in LOOPS.items():
        loop = f"a hand-written {library} loop"
        yield row(f"Steps a second on 2 processes, `{name}`, `fastest`", loop, f"{name} fastest", name, "≥ 0.95")
        target = "≥ 0.95" if name == "ddp" else ""
        yield row("", "the same with our thread policy", f"{name} fastest", f"{name} patient", target)
        yield row("The same, `ordered`", loop, f"{name} ordered", name, "≥ 0.9")
        yield row("", "the same with our thread policy", f"{name} ordered", f"{name} patient")
        yield row("The same at 4 micro-batches a process", loop, f"{name} ordered 4", f"{name} 4")
    for name in SHARDED:
        what = f"Training blocked for a checkpoint of 10M parameters, `{name}`"
        yield ratio_row(what, "a copy of the share", found[f"{name} save"], found[f"{name} copy"], "s", confidence=True)


def _runner(group: ProcessGroup, config: dict[str, Any], runner_class: type[StageRunner] = StageRunner) -> Any:
    stage = group.from_rank(0, lambda: plan_of({**config, "resources": RESOURCES}).stages[0])
    return runner_class(Store().folder(stage.fingerprint), stage, group, StopRequest())


def _ours(group: ProcessGroup, strategy: str, gradient_sum: str, passes: int = 1) -> None:
    config = steps.transformer(STEPS, passes)
    config["trainer"].update(strategy=strategy, gradient_sum=gradient_sum)
    config["loader"]["micro_batch_size"] = by_hand.BATCH_SIZE // 2 // passes
    _runner(group, config).train()


def _contestants(group: ProcessGroup) -> dict[str, Callable[[], None]]:
    as_it_comes = distributed.new_group()
    with _sched_batch():
        patient = distributed.new_group()
    contestants = {}
    for name in LOOPS:
        loop = partial(by_hand.train, STEPS, group.accelerator, sharded=name == "fsdp")
        contestants |= {
            f"{name} fastest": partial(_ours, group, name, "fastest"),
            name: partial(loop, as_it_comes),
            f"{name} ordered": partial(_ours, group, name, "ordered"),
            f"{name} patient": partial(loop, patient),
            f"{name} ordered 4": partial(_ours, group, name, "ordered", 4),
            f"{name} 4": partial(loop, as_it_comes, passes=4),
        }
    return contestants


def _speed(group: ProcessGroup, name: str, train: Callable[[], None]) -> float:
    train()
    group.barrier()
    return float(Path("speed").read_text()) / (4 if name.endswith("4") else 1)


class _Saves(StageRunner):
    def before_end(self) -> None:
        optimizer = getattr(self.trainer.optimizers[0], "optim", self.trainer.optimizers[0])
        moments = [value for state in optimizer.state.values() for value in state.values()]
        tensors = [local(tensor) for tensor in (*self.module.parameters(), *moments)]
        buffers = [torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda) for tensor in tensors]

        def blocked(work: Callable[[], Any]) -> float:
            self.process_group.barrier()
            began = time.perf_counter()
            work()
            seconds = time.perf_counter() - began
            self.checkpointer.writes.settle(wait=True)
            return seconds

        save = partial(blocked, partial(self.checkpointer.save, wait=False))
        save()  # which makes the buffers
        copy = partial(blocked, lambda: list(map(torch.Tensor.copy_, buffers, tensors)))
        self.results = interleaved({"save": save, "copy": copy}, ROUNDS)


def _saves(group: ProcessGroup, strategy: str) -> dict[str, list[float]]:
    config = {
        "version": strategy,
        "model": {"_target_": "benchmarks.subjects.Large", "megabytes": SAVED_MEGABYTES},
        "data": "benchmarks.subjects.points",
        "loader": {"batch_size": 2},
        "optimizer": "torch.optim.AdamW",
        "trainer": {"strategy": strategy},
        "stages": [{"name": "a", "steps": 1}],
    }
    runner = _runner(group, config, _Saves)
    runner.train()
    return {f"{strategy} {name}": seconds for name, seconds in runner.results.items()}


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    group = ProcessGroup.join(Settings.model_validate({"model": "torch.nn.Identity", "resources": RESOURCES}))
    timed = {name: partial(_speed, group, name, train) for name, train in _contestants(group).items()}
    results = interleaved(timed, ROUNDS)
    for strategy in SHARDED:
        results |= _saves(group, strategy)
    if group.rank == 0:
        Path("results.json").write_text(json.dumps(results))
    group.leave()


if __name__ == "__main__":
    main()
