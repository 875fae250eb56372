"""The loop that a careful user writes: python -m benchmarks.by_hand STEPS, once for each rank."""

import os
import sys
from pathlib import Path

import torch
from examples.demo.text import HelpText
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.subjects import Timed

BATCH_SIZE, CONTEXT, LOG_EVERY = 24, 48, 50


def train(steps: int, device: str, rank: int = 0, processes: int = 1) -> None:
    model: torch.nn.Module = Timed("transformer", steps).to(device)
    if processes > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    data = HelpText("training", CONTEXT)
    loader = DataLoader(data, BATCH_SIZE // processes, sampler=DistributedSampler(data, processes, rank))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with Path(f"by-hand-{rank}.csv").open("w") as log:
        for step, (inputs, targets) in zip(range(1, steps + 1), loader, strict=False):
            loss = torch.nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step % LOG_EVERY == 0:
                print(step, loss.item(), file=log, flush=True)


if __name__ == "__main__":
    own, on_gpus = int(os.environ["RANK"]), torch.cuda.device_count() >= 2
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo")
    train(int(sys.argv[1]), f"cuda:{own}" if on_gpus else "cpu", own, int(os.environ["WORLD_SIZE"]))
