"""Training batches from indexed datasets, where any step can be loaded without the steps before it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import Subset

from stagewise.config.ramps import Ramp
from stagewise.data.data_sources import DataSource, drawn_mixture
from stagewise.data.loading.indexed_mix import IndexedMix
from stagewise.data.loading.loading_plan import LoadingPlan
from stagewise.data.loading.repeatability import call_in_child
from stagewise.data.loading.seeded_loads import SeededLoads
from stagewise.data.loading.workers import Workers
from stagewise.data.orders import DrawnBySampler, Order, Sampled
from stagewise.data.position import BatchLayout, DataPosition, StepBatches, part_batch_sizes
from stagewise.data.prepared import Prepared
from stagewise.data.ramped_data import DataAttributes, weights_at
from stagewise.data.seeds import derive_seed
from stagewise.data.tabular.tables import Table
from stagewise.errors import StagewiseError

_TIMEOUT_SECONDS = 3600


class BatchRequest(NamedTuple):
    """Everything that determines a micro-batch."""

    epoch: int
    seed: int
    step: int  # of the run, for the ramps
    indices: list[list[Any] | None]  # for each part; None if it is exhausted


class _PlannedStep(NamedTuple):
    """A step before it is loaded."""

    position: DataPosition
    after: DataPosition
    step: int  # of the run
    layout: BatchLayout
    ends_epoch: bool
    mixed: list[int] | None  # the indices of a Mix, which depend on the steps before


class _Loading:
    """Turns a request into a micro-batch; each worker has a copy."""

    def __init__(self, source: DataSource, key: int, ramps: Mapping[str, Ramp]) -> None:
        self.source = source
        self.ramps = ramps
        self.attributes = DataAttributes(source)
        self.key = key
        self.epoch: int | None = None
        self.loads = SeededLoads(source, source.origins)

    def enter(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch = epoch
            self.loads.set_epoch(epoch, derive_seed(self.key, "epoch", epoch))

    def __getitem__(self, request: BatchRequest) -> Any:
        self.enter(request.epoch)
        with self.attributes.at(self.ramps, request.step):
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

    def __init__(self, source: DataSource, plan: LoadingPlan, workers: int, pin_memory: bool) -> None:
        self.source = source
        self.plan = plan
        self.key = plan.key
        self.sizes = part_batch_sizes(source, plan.layouts(0))  # several parts have no ramp of their sizes
        self.orders: list[Order] = [part.order for part in source.parts if part.order is not None]
        mixture = drawn_mixture(source)
        self.mix = IndexedMix(mixture, plan.key, plan.uses) if mixture else None
        self.loading = _Loading(source, plan.key, plan.schedule.ramps)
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

    def steps_in(self, position: DataPosition, batch_size: int) -> int:
        """Return the steps of the position's epoch, if the rest of them have this batch size."""
        samples = self._samples_of_parts(position.epoch, batch_size)
        if len(samples) == 1:
            return position.steps_in_epoch(samples[0], batch_size)
        steps = [count // size for count, size in zip(samples, self.sizes, strict=True)]
        return min(steps) if self.source.mode == "min_size" else max(steps)

    def samples_in(self, epoch: int) -> int:
        return self._samples_of_parts(epoch, 0)[0]

    def _samples_of_parts(self, epoch: int, batch_size: int) -> list[int]:
        self.loading.enter(epoch)
        counts = [order.size(derive_seed(self.key, number, 0), epoch) for number, order in enumerate(self.orders)]
        for samples, size in zip(counts, self.sizes if len(counts) > 1 else [batch_size], strict=True):
            if samples < size:
                raise StagewiseError(
                    f"The training data holds {samples} samples, which is less than one step of {size}. "
                    "Lower loader.batch_size."
                )
            self.left_over = samples % size if size else self.left_over
        return counts

    def rest_of_epoch(self, position: DataPosition, turn: int) -> Iterator[StepBatches]:
        """Yield the steps from `position` on. Micro-batches are fetched from the workers lazily."""
        samples = self._samples_of_parts(position.epoch, self.plan.layouts(turn).batch_size)
        steps, self.loaded = self._planned_steps(position, turn), None

        def micro_batches(planned: _PlannedStep) -> Iterator[Any]:
            nonlocal steps
            for done in range(planned.layout.accumulation):
                if self.loaded is None:
                    steps, ahead = itertools.tee(steps)
                    requests = self._requests(itertools.chain([planned], ahead), samples)
                    self.requests.items = itertools.islice(requests, done, None)
                    self.loaded = iter(self.workers)
                yield next(self.loaded)

        while planned := next(steps, None):
            yield StepBatches(micro_batches(planned), planned.ends_epoch, planned.after, planned.layout)

    def _planned_steps(self, position: DataPosition, first_turn: int) -> Iterator[_PlannedStep]:
        schedule, layouts = self.plan.schedule, self.plan.layouts
        samples = self.samples_in(position.epoch) if len(self.orders) == 1 else None
        steps = 0 if samples else self.steps_in(position, layouts(first_turn).batch_size)

        def is_over(position: DataPosition, turn: int) -> bool:
            return samples - position.samples < layouts(turn).batch_size if samples else position.step >= steps

        for turn in itertools.count(first_turn):
            if is_over(position, turn):
                return
            step, layout, indices, mixed = schedule.step_of(turn), layouts(turn), None, None
            if self.mix:
                weights = weights_at(schedule.ramps, step, self.mix.mixture.names, self.mix.mixture.weights)
                indices, mixed = self.mix.take(position, weights, layout.batch_size)
            read = position.samples + layout.batch_size
            after = replace(
                position, step=position.step + 1, samples=read, left=samples and samples - read, mixed=mixed
            )
            yield _PlannedStep(position, after, step, layout, is_over(after, turn + 1), indices)
            position = after

    def _requests(self, steps: Iterator[_PlannedStep], samples: list[int]) -> Iterator[BatchRequest]:
        for planned in steps:
            epoch = planned.position.epoch
            for micro in planned.layout.local_micro_batches:
                seed = derive_seed(self.key, "load", epoch, planned.position.step, micro)
                yield BatchRequest(epoch, seed, planned.step, self._indices(planned, micro, samples))

    def _indices(self, planned: _PlannedStep, micro: int, samples: list[int]) -> list[list[Any] | None]:
        """`samples` has the number of each part's samples in the epoch."""
        position, layout = planned.position, planned.layout
        if planned.mixed is not None:
            return [planned.mixed[micro * layout.micro_batch_size : (micro + 1) * layout.micro_batch_size]]
        indices: list[list[Any] | None] = []
        for number, order in enumerate(self.orders):
            cycle, start, size = 0, position.samples, layout.batch_size
            if len(self.orders) > 1:
                size = self.sizes[number]
                cycle, step_in_cycle = divmod(position.step, samples[number] // size)
                start = step_in_cycle * size
            count = size // layout.micro_batches
            start += micro * count
            has_run_out = cycle > 0 and self.source.mode == "max_size"
            key = derive_seed(self.key, number, cycle)
            indices.append(None if has_run_out else order.take(key, position.epoch, start, start + count))
        return indices

    def indices_at(self, position: DataPosition, turn: int) -> list[list[Any]]:
        """Return each part's sample indices in one step, across all processes, as plain values."""
        planned, samples = next(self._planned_steps(position, turn)), self._samples_of_parts(position.epoch, 0)
        by_micro = [self._indices(planned, micro, samples) for micro in range(planned.layout.micro_batches)]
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
