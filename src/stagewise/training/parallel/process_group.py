"""The processes that train one stage together, and how they agree without waiting for each other."""

import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from stagewise.config.schema.settings import Settings
from stagewise.errors import StagewiseError
from stagewise.runtime import devices
from stagewise.training.parallel import rendezvous

Value = TypeVar("Value")

ARRIVAL = timedelta(seconds=rendezvous.ARRIVAL_SECONDS)
SILENCE = timedelta(seconds=float(os.environ.get("STAGEWISE_SILENCE_SECONDS", 30 * 60)))
# A vote costs one or two milliseconds of CPU time, so most steps skip it if steps are this quick.
_QUICK_SECONDS = 0.1
_STEPS_TIMED = 16
_STEPS_WITHOUT_VOTE = 8
# With more ranks, values pass through rank 0, as the messages of an all-gather grow with the square of their number.
_FEW_RANKS = 8

_SINGLE_PROCESS = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "NODE_RANK": "0",
    "SLURM_PROCID": "0",
    "SLURM_NTASKS": "1",
}


class _Votes:
    """Exchanges yes-or-no requests in the background, so that no step waits for another process."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.ballot = torch.empty(0)
        self.pending: Any = None  # the running all-reduce of `ballot`
        self.times: deque[float] = deque(maxlen=_STEPS_TIMED)
        self.steps_to_skip = 0

    def exchange(self, requests: Sequence[bool]) -> list[bool]:
        """Send these requests, and return what any process has asked for in the last exchange."""
        now = time.monotonic()
        self.times.append(now)
        granted = [False] * len(requests)
        if self.pending is not None:
            self.pending.wait()
            self.pending = None
            *granted, any_is_slow = (count > 0 for count in self.ballot.tolist())
            self.steps_to_skip = 0 if any_is_slow else _STEPS_WITHOUT_VOTE
        if self.steps_to_skip:
            self.steps_to_skip -= 1
            return granted
        is_slow = len(self.times) < _STEPS_TIMED or now - self.times[0] > _QUICK_SECONDS * _STEPS_TIMED
        still_open = [asked and not is_granted for asked, is_granted in zip(requests, granted, strict=True)]
        self.ballot = torch.tensor([*still_open, is_slow], dtype=torch.int64)
        self.pending = distributed.all_reduce(self.ballot, group=self.group, async_op=True)
        return granted


@dataclass
class ProcessGroup:
    """This process's place among a stage's processes. By default, it is the only one and uses the CPU."""

    accelerator: str = "cpu"
    rank: int = 0
    size: int = 1
    per_node: int = 1
    is_single_process: bool = False  # within `as_single_process`
    _solo_group: Any = None  # of this process only
    _cpu_group: Any = None  # of all processes; on the CPU, so that an exchange never waits for the device
    _votes: _Votes | None = None

    @classmethod
    def alone(cls, settings: Settings) -> "ProcessGroup":
        return cls(devices.choose(int(settings.uses_gpus)))

    @classmethod
    def join(cls, settings: Settings) -> "ProcessGroup":
        """Connect to the other processes that the launcher has started."""
        rank, size, per_node = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        if size != settings.resources.world_size:
            raise StagewiseError(f"{size} process(es) were started, not {settings.resources.world_size}.")
        accelerator = devices.choose(per_node if settings.uses_gpus else 0, int(os.environ["LOCAL_RANK"]))
        if size == 1:
            return cls(accelerator)
        backend = "nccl" if accelerator == "cuda" else "gloo"
        if size == per_node:
            rendezvous.keep_to_loopback()
        if size > _FEW_RANKS:  # or Gloo would connect each pair of ranks
            os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
        store = _meet(rank, size)
        with _sched_batch() if backend == "gloo" else nullcontext():
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=SILENCE)
        cpu_group = _new_cpu_group(SILENCE)
        solo_group = distributed.new_group([rank], backend="gloo", use_local_synchronization=True)
        return cls(
            accelerator, rank, size, per_node, _solo_group=solo_group, _cpu_group=cpu_group, _votes=_Votes(cpu_group)
        )

    def gpu_model(self) -> str | None:
        return devices.gpu_model() if self.accelerator == "cuda" else None

    def as_single_process(self) -> AbstractContextManager[None]:
        """Context in which the trainer, torch.distributed and the environment report rank 0 of 1.

        The user's data code runs in it, so that it yields all of the data. Stagewise then shards the data itself.
        """
        return nullcontext() if self.size == 1 or self.is_single_process else self._hiding_others()

    @contextmanager
    def _hiding_others(self) -> Iterator[None]:
        world = distributed.group.WORLD
        variables = {name: os.environ[name] for name in _SINGLE_PROCESS if name in os.environ}
        os.environ.update({name: _SINGLE_PROCESS[name] for name in variables})
        distributed.group.WORLD = self._solo_group
        self.is_single_process = True
        try:
            yield
        finally:
            self.is_single_process = False
            distributed.group.WORLD = world
            os.environ.update(variables)

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Run code that may download or cache, as a single process: rank 0, then the first on each node, then all."""
        if self.is_single_process:  # a nested call
            yield
            return
        if self.rank == 0:
            turn = 0
        elif self.rank % self.per_node == 0:
            turn = 1
        else:
            turn = 2
        for _ in range(turn):
            self.barrier()
        with self.as_single_process():
            yield
        for _ in range(2 - turn):
            self.barrier()

    def any_process(self, requests: Sequence[bool]) -> list[bool]:
        """Whether any process makes each request.

        Several processes get the answer some steps later, all at the same step, so a request must last until then.
        """
        return self._votes.exchange(requests) if self._votes else list(requests)

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order."""
        if self.size > _FEW_RANKS:
            on_first = self.gather_on_first(value)
            return self.from_rank(0, lambda: on_first)
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self._cpu_group)
        return values

    def gather_on_first(self, value: Value) -> list[Value]:
        """Like `gather`, but each other rank gets only its own value."""
        values = [value] * (1 if self.rank else self.size)
        if self.size > 1:
            distributed.gather_object(value, None if self.rank else values, group_dst=0, group=self._cpu_group)
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Like `gather`, for equally many numbers on each rank, but in one collective instead of two."""
        rows = torch.empty(self.size, len(numbers), dtype=torch.float64)
        own = torch.tensor(numbers, dtype=torch.float64)
        if self.size > _FEW_RANKS:
            distributed.gather(own, None if self.rank else list(rows), group_dst=0, group=self._cpu_group)
            distributed.broadcast(rows, group_src=0, group=self._cpu_group)
        else:
            distributed.all_to_all_single(rows, own.repeat(self.size, 1), group=self._cpu_group)
        return rows.tolist()

    def sum_numbers(self, numbers: Sequence[float]) -> list[float]:
        """Each number's sum over the processes."""
        sums = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(sums, group=self._cpu_group)
        return sums.tolist()

    def from_rank(self, rank: int, make: Callable[[], Value]) -> Value:
        """Call `make` on that rank only, and return its result on all ranks."""
        box: list[Any] = [make() if rank == self.rank else None]
        if self.size > 1:
            distributed.broadcast_object_list(box, rank, group=self._cpu_group)
        value: Value = box[0]
        return value

    def with_own_channel(self, timeout: timedelta = SILENCE) -> "ProcessGroup":
        """Return a copy with its own group, for collectives that run independently of others. All ranks call this."""
        return replace(self, _cpu_group=_new_cpu_group(timeout), _votes=None)

    def barrier(self) -> None:
        self.gather(None)

    def leave(self) -> None:
        if self.size > 1:
            self.barrier()
            distributed.destroy_process_group()


@contextmanager
def _sched_batch() -> Iterator[None]:
    """Context in which new threads get SCHED_BATCH, so that they do not preempt another thread when they wake up.

    Gloo's threads would preempt the thread whose lock they need, and then spin for the rest of their time slice.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _new_cpu_group(timeout: timedelta) -> Any:
    with _sched_batch():
        return distributed.new_group(backend="gloo", timeout=timeout)


def _meet(rank: int, size: int) -> TCPStore:
    """Connect to rank 0, and wait for all others. PyTorch's own waiting would not say who is missing."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    here = rendezvous.LOOPBACK, rendezvous.store_port()
    listener = socket.create_server(here).detach() if rank == 0 else None  # PyTorch's would be on all interfaces
    try:
        store = TCPStore(*here, size, rank == 0, ARRIVAL, wait_for_workers=False, master_listen_fd=listener)
    except distributed.DistError as error:
        cause = str(error).splitlines()[0]
        raise StagewiseError(f"Rank {rank} found no rank 0 at {address}:{port}: {cause}") from None
    store.set(f"arrived/{rank}", "")
    if store.add("arrivals", 1) == size:
        store.set("all arrived", "")
    try:
        store.wait(["all arrived"], ARRIVAL)
    except distributed.DistError:
        absent = [str(other) for other in range(size) if not store.check([f"arrived/{other}"])]
        raise StagewiseError(
            f"Rank {', '.join(absent)} of {size} did not arrive within {ARRIVAL.total_seconds():.0f} seconds."
        ) from None
    return store
