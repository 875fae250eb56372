"""Runs loading in worker processes or in this one, with the same result either way."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from stagewise.errors import StagewiseError


def unchanged(item: Any) -> Any:
    return item


@contextmanager
def one_thread() -> Iterator[None]:
    """Workers compute with one thread, and a sum over two threads has other bits."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Workers:
    """Items of a dataset that makes whole batches. The workers live until `close`."""

    def __init__(
        self,
        dataset: Any,
        keys: Iterable[Any] | None,
        count: int,
        *,
        pin_memory: bool,
        init: Callable[[int], None] | None = None,
    ) -> None:
        self.dataset = dataset
        self.keys = keys
        self.loader: DataLoader[Any] | None = None
        if count:
            self.loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=keys,
                num_workers=count,
                collate_fn=unchanged,
                pin_memory=pin_memory,
                worker_init_fn=init,
                persistent_workers=True,
                generator=torch.Generator(),  # or starting an epoch would draw from the global one
            )

    def __iter__(self) -> Iterator[Any]:
        return self._here() if self.loader is None else self._from_workers(self.loader)

    def _here(self) -> Iterator[Any]:
        items = iter(self.dataset) if self.keys is None else (self.dataset[key] for key in self.keys)
        while True:
            with one_thread():
                item = next(items, _END)
            if item is _END:
                return
            yield item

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
        iterator = self.loader._iterator if self.loader is not None else None
        for worker in getattr(iterator, "_workers", ()):
            # At exit, multiprocessing would wait for ever for a worker that blocks SIGTERM.
            worker.terminate = worker.kill
        if iterator is not None:
            iterator._shutdown_workers()  # type: ignore[attr-defined]
        if self.loader is not None:
            self.loader._iterator = None


_END = object()
