"""A GPT in bf16, trained by Stagewise and by a hand-written loop: python -m benchmarks.gpt [--compile] [--fastest]

It prints its rows of the table as it gets them.
"""

import argparse
import gc
import itertools
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import Row, interleaved, plan_of, ratio_row, runner_for, seconds
from stagewise.training.process_state import process_state_restored
from stagewise.training.runner import StageRunner

IS_EMULATED = "CUDA_EMULATOR" in os.environ
# GPT-2's sizes, with its vocabulary rounded up to a multiple of 64: 124M parameters.
WORDS, CONTEXT, WIDTH, LAYERS, HEADS = (64, 8, 16, 1, 2) if IS_EMULATED else (50304, 1024, 768, 12, 12)
MICRO_BATCH_SIZE, MICRO_BATCHES = 8, 2
# A stage checks itself at steps 16 and 32, and `make bench` times that by itself.
FIRST_STEP, LAST_STEP = 17, 31
ROUNDS = 1 if IS_EMULATED else 3
ADAMW = {"lr": 6e-4, "fused": not IS_EMULATED}
_seeds = itertools.count()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor) -> Tensor:
        query, key, value = self.attend(states).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.merge(mixed.transpose(1, 2).flatten(2))
        return states + self.feed(states)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, batch: list[Tensor]) -> Tensor:
        tokens, labels = batch
        logits = functional.linear(self.blocks(functional.embedding(tokens, self.words) + self.positions), self.words)
        return functional.cross_entropy(logits.view(-1, WORDS), labels.view(-1))


def random_text() -> TensorDataset:
    text = torch.randint(WORDS, (1024, CONTEXT + 1))
    return TensorDataset(text[:, :-1], text[:, 1:])


@dataclass
class Measurement:
    tokens_a_second: float = 0
    peak_megabytes: float = 0
    save_seconds: float = 0


def measured(train: Callable[[Measurement], None]) -> Measurement:
    """Both sides are timed alike, from within their optimizer."""
    found, steps, times = Measurement(), itertools.count(1), []

    def after_step(*_: Any) -> None:
        if (step := next(steps)) in (FIRST_STEP, LAST_STEP):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        if step == LAST_STEP:
            found.peak_megabytes = torch.cuda.max_memory_allocated() / 1e6

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with register_optimizer_step_post_hook(after_step), process_state_restored():
        train(found)
    found.tokens_a_second = (
        (LAST_STEP - FIRST_STEP) * MICRO_BATCHES * MICRO_BATCH_SIZE * CONTEXT / (times[1] - times[0])
    )
    return found


class Measured(BaseException):
    """Ends a stage before it writes its result."""


def by_stagewise(found: Measurement, *, compiled: bool, fastest: bool) -> None:
    class Runner(StageRunner):
        def between_steps(self) -> None:
            super().between_steps()
            if self.loop.step == LAST_STEP:
                for _ in range(2):  # the first save makes the buffers
                    self.checkpointer.writes.settle(wait=True)
                    found.save_seconds = seconds(lambda: self.checkpointer.save(wait=False))
                raise Measured

    trainer = {"precision": "bf16-mixed", "gradient_clip_val": 1, "compile": compiled}
    config = {
        "seed": next(_seeds),
        "model": "benchmarks.gpt.Gpt",
        "data": "benchmarks.gpt.random_text",
        "loader": {"batch_size": MICRO_BATCHES * MICRO_BATCH_SIZE, "micro_batch_size": MICRO_BATCH_SIZE},
        "optimizer": {"_target_": "torch.optim.AdamW", **ADAMW},
        "trainer": {**trainer, "deterministic": not fastest},
        "resources": {"gpus": 1},
        "stages": [{"name": "a", "steps": 2 * LAST_STEP}],
    }
    with suppress(Measured):
        runner_for(plan_of(config).stages[0], Runner).train()


def by_hand(found: Measurement, *, compiled: bool, fastest: bool) -> None:
    torch.use_deterministic_algorithms(not fastest)
    torch.utils.deterministic.fill_uninitialized_memory = False
    model = Gpt().cuda()
    if compiled:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    batches = iter(DataLoader(random_text(), MICRO_BATCH_SIZE, shuffle=True, pin_memory=True))
    for _ in range(LAST_STEP):
        optimizer.zero_grad()
        for _ in range(MICRO_BATCHES):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model([tensor.cuda(non_blocking=True) for tensor in next(batches)])
            (loss / MICRO_BATCHES).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def rows(*, compiled: bool, fastest: bool) -> Iterator[Row]:
    sides = {
        side.__name__: partial(measured, partial(side, compiled=compiled, fastest=fastest))
        for side in (by_stagewise, by_hand)
    }
    ours, theirs = interleaved(sides, ROUNDS).values()
    how = f"{'compiled' if compiled else 'plain'}, {'fastest' if fastest else 'deterministic'} kernels"
    speeds = ([one.tokens_a_second for one in side] for side in (ours, theirs))
    yield ratio_row(
        f"Tokens a second, {how}", "a hand-written loop", *speeds, "tokens/s", "" if IS_EMULATED else "≥ 0.98"
    )
    if not IS_EMULATED:  # which does not count its memory
        peaks = ([one.peak_megabytes for one in side] for side in (ours, theirs))
        yield ratio_row("Its peak memory", "that loop", *peaks, "MB")
    yield "Its pause for a save", "", "", f"{statistics.median(one.save_seconds for one in ours):.3g} s", ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--compile", action="store_true", dest="compiled")
    parser.add_argument("--fastest", action="store_true")
    logging.disable(logging.WARNING)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    for row in rows(**vars(parser.parse_args())):
        print(f"| {' | '.join(row)} |", flush=True)
