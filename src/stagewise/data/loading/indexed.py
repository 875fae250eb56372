"""Training batches from indexed datasets, where any step can be loaded without the steps before it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import Subset

from stagewise.data.data_sources import DataSource
from stagewise.data.loading.repeatability import call_in_child
from stagewise.data.loading.seeded_loads import SeededLoads
from stagewise.data.loading.workers import Workers
from stagewise.data.orders import DrawnBySampler, Order, Sampled
from stagewise.data.position import BatchLayout, DataPosition, StepBatches, part_batch_sizes
from stagewise.data.prepared import Prepared
from stagewise.data.seeds import derive_seed
from stagewise.data.tabular.tables import Table
from stagewise.errors import StagewiseError

_TIMEOUT_SECONDS = 3600


class BatchRequest(NamedTuple):
    """Everything that determines a micro-batch."""

    epoch: int
    seed: int
    indices: list[list[Any] | None]  # for each part; None if it is exhausted


class _Loading:
    """Turns a request into a micro-batch; each worker has a copy."""

    def __init__(self, source: DataSource, key: int) -> None:
        self.source = source
        self.key = key
        self.epoch: int | None = None
        self.loads = SeededLoads(source, source.origins)

    def enter(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch = epoch
            self.loads.set_epoch(epoch, derive_seed(self.key, "epoch", epoch))

    def __getitem__(self, request: BatchRequest) -> Any:
        self.enter(request.epoch)
        return self.loads.load(lambda: self._batch(request), request.seed)

    def _batch(self, request: BatchRequest) -> Any:
        batches = [
            None if indices is None else part.collate(part.samples(indices))
            for part, indices in zip(self.source.parts, request.indices, strict=True)
        ]
        return self.source.assemble(batches)


def _in_users_dataset(dataset: Any, indices: list[Any]) -> list[Any]:
    """Map indices to those of the user's dataset, as `holdout` and `random_split` renumber their samples."""
    if isinstance(dataset, Subset):
        return _in_users_dataset(dataset.dataset, [dataset.indices[index] for index in indices])
    if isinstance(dataset, Table):
        return [f"line {line}" for line in dataset.lines[indices]]
    if isinstance(dataset, Prepared):
        return _in_users_dataset(dataset.dataset, indices)
    plain = [index.tolist() if hasattr(index, "tolist") else index for index in indices]
    return [index if isinstance(index, int) else str(index) for index in plain]


class _Requests:
    """A sampler whose items can be replaced each epoch without restarting the workers."""

    def __init__(self) -> None:
        self.items: Iterator[BatchRequest] = iter(())

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.items


class IndexedBatches:
    """Computes each micro-batch's indices from its position, and has workers load them."""

    def __init__(self, source: DataSource, layout: BatchLayout, key: int, workers: int, pin_memory: bool) -> None:
        self.source = source
        self.layout = layout
        self.key = key
        self.sizes = part_batch_sizes(source, layout)
        self.orders: list[Order] = [part.order for part in source.parts if part.order is not None]
        self.loading = _Loading(source, key)
        self.requests = _Requests()
        self.workers = Workers(self.loading, self.requests, workers, pin_memory=pin_memory, parts=source.parts)
        self.loaded: Iterator[Any] | None = None  # the remaining micro-batches
        self.left_over = 0  # the last part's samples that do not fill a step, in the last epoch measured

    def note_change(self, *, within_epoch: bool) -> None:
        """Discard prefetched batches and the workers' copies of the data, after a hook has changed it."""
        self.workers.close()
        self.loaded = None
        self.loading.loads.may_have_changed = True
        for order in self.orders:
            if not within_epoch and isinstance(order, Sampled | DrawnBySampler):
                order.refresh()

    def renew_workers(self) -> None:
        self.workers.close()

    def steps_in(self, epoch: int) -> int:
        steps = self._steps_of_parts(epoch)
        return min(steps) if self.source.mode == "min_size" else max(steps)

    def _steps_of_parts(self, epoch: int) -> list[int]:
        self.loading.enter(epoch)
        steps = []
        for number, (order, batch_size) in enumerate(zip(self.orders, self.sizes, strict=True)):
            samples = order.size(derive_seed(self.key, number, 0), epoch)
            if samples < batch_size:
                raise StagewiseError(
                    f"The training data holds {samples} samples, which is less than one step of {batch_size}. "
                    "Lower loader.batch_size."
                )
            steps.append(samples // batch_size)
            self.left_over = samples % batch_size
        return steps

    def rest_of_epoch(self, position: DataPosition) -> Iterator[StepBatches]:
        """Yield the steps from `position` on. Micro-batches are fetched from the workers lazily."""
        steps = self.steps_in(position.epoch)
        steps_of_parts, self.loaded = self._steps_of_parts(position.epoch), None

        def micro_batches(step: int) -> Iterator[Any]:
            for done in range(self.layout.accumulation):
                if self.loaded is None:
                    requests = self._requests(replace(position, step=step), steps, steps_of_parts)
                    self.requests.items = itertools.islice(requests, done, None)
                    self.loaded = iter(self.workers)
                yield next(self.loaded)

        for step in range(position.step, steps):
            yield StepBatches(micro_batches(step), step + 1 == steps, replace(position, step=step + 1))

    def _requests(self, position: DataPosition, steps: int, steps_of_parts: list[int]) -> Iterator[BatchRequest]:
        for step in range(position.step, steps):
            for micro in self.layout.local_micro_batches:
                indices = self._indices(position.epoch, step, micro, steps_of_parts)
                yield BatchRequest(position.epoch, derive_seed(self.key, "load", position.epoch, step, micro), indices)

    def _indices(self, epoch: int, step: int, micro: int, steps_of_parts: list[int]) -> list[list[Any] | None]:
        indices: list[list[Any] | None] = []
        for number, order in enumerate(self.orders):
            cycle, step_in_cycle = divmod(step, steps_of_parts[number])
            count = self.sizes[number] // self.layout.micro_batches
            start = step_in_cycle * self.sizes[number] + micro * count
            has_run_out = cycle > 0 and self.source.mode == "max_size"
            key = derive_seed(self.key, number, cycle)
            indices.append(None if has_run_out else order.take(key, epoch, start, start + count))
        return indices

    def indices_at(self, position: DataPosition) -> list[list[Any]]:
        """Return each part's sample indices in one step, across all processes, as plain values."""
        steps_of_parts = self._steps_of_parts(position.epoch)
        micro_batches = range(self.layout.micro_batches)
        by_micro = [self._indices(position.epoch, position.step, micro, steps_of_parts) for micro in micro_batches]
        return [
            [index for indices in of_micros for index in _in_users_dataset(part.dataset, indices or [])]
            for part, *of_micros in zip(self.source.parts, *by_micro, strict=True)
        ]

    def close(self) -> None:
        self.workers.close()


class StatefulSampled(Sampled):
    """The order of a stateful sampler, which is iterated once per finished epoch, including those before a resume.

    The current epoch's order may be requested repeatedly, so a child process computes it.
    """

    def __init__(self, order: Sampled, key: int, first_epoch: int) -> None:
        super().__init__(order.sampler)
        self.generators = order.generators
        self.key = key
        self.next_epoch = first_epoch

    def catch_up(self, epoch: int) -> None:
        while self.next_epoch < epoch:
            super().run_through(self.key, self.next_epoch)
            self.next_epoch += 1

    def run_through(self, key: int, epoch: int) -> list[Any]:
        self.catch_up(epoch)
        indices = call_in_child(lambda: Sampled.run_through(self, key, epoch), _TIMEOUT_SECONDS)
        if indices is None:
            raise StagewiseError(
                f"{type(self.sampler).__name__} keeps state between epochs, and failed in a child process in "
                f"epoch {epoch}. Make its order depend only on the epoch from set_epoch(epoch)."
            )
        return indices
