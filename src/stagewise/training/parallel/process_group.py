"""The processes that train one stage together, and how they agree without waiting for each other."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed
from torch._C._distributed_c10d import Store, TCPStore

from stagewise.config.schema.settings import Settings
from stagewise.errors import StagewiseError

Value = TypeVar("Value")

ARRIVAL = timedelta(seconds=float(os.environ.get("STAGEWISE_ARRIVAL_SECONDS", 5 * 60)))
SILENCE = timedelta(seconds=float(os.environ.get("STAGEWISE_SILENCE_SECONDS", 30 * 60)))
# A vote takes a millisecond or two of the CPU. Where steps are so quick that this shows, most go without one.
_QUICK_SECONDS, _STEPS_TIMED, _STEPS_OF_REST = 0.1, 16, 8

_ALONE = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "NODE_RANK": "0",
    "SLURM_PROCID": "0",
    "SLURM_NTASKS": "1",
}


def pick_accelerator(settings: Settings, needed: int) -> str:
    """`needed` is the number of GPUs on this machine, if the stage asks for any."""
    if not settings.resources.gpus or settings.trainer.accelerator == "cpu":
        return "cpu"
    if (visible := torch.cuda.device_count()) < needed:
        raise StagewiseError(
            f"resources.gpus asks for {needed} GPU(s) here, but {visible or 'none'} can be seen. "
            "To train on the CPU all the same, write trainer: {accelerator: cpu}."
        )
    return "cuda"


@dataclass
class ProcessGroup:
    accelerator: str = "cpu"
    rank: int = 0
    size: int = 1
    per_node: int = 1
    is_single_process: bool = False
    _own_group: Any = None  # of this process only
    _group: Any = None  # on the CPU, so that a vote never waits for the device
    _pending: tuple[torch.Tensor, Any] | None = None
    _times: deque[float] = field(default_factory=lambda: deque(maxlen=_STEPS_TIMED))
    _resting: int = 0

    @classmethod
    def alone(cls, settings: Settings) -> "ProcessGroup":
        return cls(pick_accelerator(settings, 1))

    @classmethod
    def join(cls, settings: Settings) -> "ProcessGroup":
        """Meet the other processes that the launcher has started."""
        rank, size, per_node = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        if size != settings.resources.world_size:
            raise StagewiseError(f"{size} process(es) were started, not {settings.resources.world_size}.")
        process_group = cls(pick_accelerator(settings, per_node), rank, size, per_node)
        if process_group.accelerator == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if size > 1:
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            try:
                store = TCPStore(address, port, size, rank == 0, ARRIVAL, wait_for_workers=False)
            except distributed.DistError as error:
                cause = str(error).splitlines()[0]
                raise StagewiseError(f"Rank {rank} found no rank 0 at {address}:{port}: {cause}") from None
            _await_all(store, rank, size)
            backend = "nccl" if process_group.accelerator == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=SILENCE)
            process_group._group = distributed.new_group(backend="gloo", timeout=SILENCE)
            process_group._own_group, _ = distributed.new_subgroups(1, backend="gloo")
        return process_group

    def as_single_process(self) -> AbstractContextManager[None]:
        """For the user's data code, which is to give all of the data: Stagewise takes each process's share of it.

        In here, the trainer, torch.distributed and the environment say that this is rank 0 of 1.
        """
        return nullcontext() if self.size == 1 or self.is_single_process else self._alone()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        world, variables = distributed.group.WORLD, {name: os.environ[name] for name in _ALONE if name in os.environ}
        os.environ.update({name: _ALONE[name] for name in variables})
        distributed.group.WORLD, self.is_single_process = self._own_group, True
        try:
            yield
        finally:
            distributed.group.WORLD, self.is_single_process = world, False
            os.environ.update(variables)

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """As if alone, and so each may download or cache: rank 0 goes first, then the first on each node, then all."""
        if self.is_single_process:  # within a turn already
            yield
            return
        turn = 0 if self.rank == 0 else 1 if self.rank % self.per_node == 0 else 2
        for _ in range(turn):
            self.gather(None)
        with self.as_single_process():
            yield
        for _ in range(2 - turn):
            self.gather(None)

    def vote(self, *wishes: bool) -> list[bool]:
        """Whether any process has each wish. Several get the answer later, all at once; a wish must last till then."""
        if self.size == 1:
            return list(wishes)
        self._times.append(now := time.monotonic())
        agreed = [False] * len(wishes)
        if self._pending is not None:
            self._pending[1].wait()
            *agreed, any_slow = (bool(count) for count in self._pending[0].tolist())
            self._pending, self._resting = None, 0 if any_slow else _STEPS_OF_REST
        if self._resting:
            self._resting -= 1
            return agreed
        slow = len(self._times) < _STEPS_TIMED or now - self._times[0] > _QUICK_SECONDS * _STEPS_TIMED
        open_wishes = [wish and not granted for wish, granted in zip(wishes, agreed, strict=True)]
        ballot = torch.tensor([*open_wishes, slow], dtype=torch.int64)
        self._pending = ballot, distributed.all_reduce(ballot, group=self._group, async_op=True)
        return agreed

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self._group)
        return values

    def leave(self) -> None:
        if self.size > 1:
            self.gather(None)
            distributed.destroy_process_group()


def _await_all(store: Store, rank: int, size: int) -> None:
    store.set(f"arrived/{rank}", "")
    try:
        store.wait([f"arrived/{other}" for other in range(size)], ARRIVAL)
    except distributed.DistError:
        absent = [str(other) for other in range(size) if not store.check([f"arrived/{other}"])]
        raise StagewiseError(
            f"Rank {', '.join(absent)} of {size} did not arrive within {ARRIVAL.total_seconds():.0f} seconds."
        ) from None
