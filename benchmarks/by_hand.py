"""The loop that a careful user writes: on one process, with DDP, or with FSDP2."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from examples.demo.text import HelpText
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.subjects import Timed
from stagewise.training.parallel.fsdp.wrap_policy import entries_of_lists

BATCH_SIZE, CONTEXT, LOG_EVERY = 24, 48, 50


def train(steps: int, device: str, group: Any = None, *, sharded: bool = False, passes: int = 1) -> None:
    """`group` holds the processes, and each takes `passes` micro-batches in a step."""
    model: Any = Timed("transformer", steps * passes).to(device)
    rank, processes = (group.rank(), group.size()) if group else (0, 1)
    if sharded:
        mesh = DeviceMesh.from_group(group, device)
        for module in (*dict(entries_of_lists(model)).values(), model):
            fully_shard(module, mesh=mesh)
    elif group:
        model = DistributedDataParallel(model, process_group=group)
    data = HelpText("training", CONTEXT)
    sampler = DistributedSampler(data, processes, rank)
    batches = iter(DataLoader(data, BATCH_SIZE // processes // passes, sampler=sampler))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with Path(f"by-hand-{rank}.csv").open("w") as log:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            for number in range(1, passes + 1):
                inputs, targets = next(batches)
                with model.no_sync() if number < passes and not sharded else nullcontext():
                    loss = torch.nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device))
                    (loss / passes if passes > 1 else loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step % LOG_EVERY == 0:
                print(step, loss.item(), file=log, flush=True)
