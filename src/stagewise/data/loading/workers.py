"""Runs loading in worker processes or in this one, with the same result either way."""

import functools
import inspect
import itertools
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as torch_worker

from stagewise.data.data_sources import DataPart
from stagewise.errors import StagewiseError

_END = object()


def unchanged(item: Any) -> Any:
    return item


@contextmanager
def one_thread() -> Iterator[None]:
    """Context that computes with one thread, as workers do: the thread count changes how sums are rounded."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def iterate_within(context: Callable[[], AbstractContextManager[None]], items: Iterator[Any]) -> Iterator[Any]:
    """Yield the items, entering the context only while each one is produced."""
    while True:
        with context():
            item = next(items, _END)
        if item is _END:
            return
        yield item


def run_worker_inits(parts: Sequence[DataPart], worker_id: int = 0, *, alone: bool = False) -> None:
    """Call each part's `worker_init_fn`, for which `get_worker_info().dataset` is that part's dataset.

    `alone` hides the other workers, from code that would divide a stream among them.
    """
    info = torch_worker.get_worker_info()
    count, seed = (info.num_workers, info.seed) if info else (1, 0)
    if alone:
        worker_id, count = 0, 1
    for part in reversed(parts):  # so that the first part's worker info remains set
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker_id, num_workers=count, seed=seed, dataset=part.dataset
        )
        if part.worker_init:
            part.worker_init(worker_id)


def outside_worker(read: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Read a stream with `get_worker_info()` returning None. In a worker, Hugging Face streams change their order."""
    info = torch_worker._worker_info
    torch_worker._worker_info = None
    items = read()
    try:
        first = list(itertools.islice(items, 1))
    except AttributeError as error:
        if info is None or error.obj is not None:
            raise
        torch_worker._worker_info = info  # the stream was written for workers only
        first = []
        items = read()
    yield from first
    yield from items


def needs_worker(part: DataPart) -> bool:
    """Whether the part's `worker_init_fn` may change the dataset, and so must run even with zero workers."""
    if part.worker_init is None:
        return False
    # Many loaders without workers have a worker_init_fn that only seeds, and a dataset that no worker can read.
    function = getattr(part.worker_init, "func", part.worker_init)
    return bool(part.workers) or not inspect.isfunction(function) or "get_worker_info" in function.__code__.co_names


class Workers:
    """Iterates over a dataset whose items are whole batches. The workers stay alive until `close`."""

    def __init__(
        self,
        dataset: Any,
        keys: Iterable[Any] | None,
        count: int,
        *,
        pin_memory: bool,
        parts: Sequence[DataPart],
        each_alone: bool = False,
    ) -> None:
        self.dataset = dataset
        self.keys = keys
        self.loader: DataLoader[Any] | None = None
        if count == 0 and any(needs_worker(part) for part in parts):
            count = 1
        if count:
            self.loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=keys,
                num_workers=count,
                collate_fn=unchanged,
                pin_memory=pin_memory,
                worker_init_fn=functools.partial(run_worker_inits, parts, alone=each_alone),
                persistent_workers=True,
                multiprocessing_context="fork" if sys.platform == "linux" else None,  # the default before Python 3.14
                generator=torch.Generator(),  # or starting an epoch would draw from the global one
            )

    def __iter__(self) -> Iterator[Any]:
        return self._in_this_process() if self.loader is None else self._from_workers(self.loader)

    def _in_this_process(self) -> Iterator[Any]:
        items = iter(self.dataset) if self.keys is None else (self.dataset[key] for key in self.keys)
        yield from iterate_within(one_thread, items)

    def _from_workers(self, loader: DataLoader[Any]) -> Iterator[Any]:
        # Workers inherit this mask. They must outlive a stop signal to the whole job, to finish the step.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            items = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)
        try:
            yield from items
        except StagewiseError as error:  # torch has put the worker's traceback into the message
            raise StagewiseError(str(error).rpartition("StagewiseError: ")[2].strip()) from None

    def close(self) -> None:
        if self.loader is None or self.loader._iterator is None:
            return
        iterator: Any = self.loader._iterator
        for worker in iterator._workers:
            # At exit, multiprocessing would wait for ever for a worker that blocks SIGTERM.
            worker.terminate = worker.kill
        iterator._shutdown_workers()
        self.loader._iterator = None
