"""Training batches from streams.

One reader goes through the samples in order, in at most one worker, and each process keeps its share.
More readers would make the order depend on their number.
"""

import itertools
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from stagewise.data.place import Layout, Place, part_batch_sizes
from stagewise.data.readers import Reader, ZipReader, reader_for
from stagewise.data.seeds import derive, reseed
from stagewise.data.sources import MixedStreams, Source
from stagewise.data.workers import Workers
from stagewise.errors import StagewiseError

Step = tuple[list[Any], bool, dict[str, Any]]  # micro-batches, whether it ends the epoch, the position after it


class _Steps(IterableDataset[Step]):
    """Every step from a place on, through all later epochs."""

    def __init__(self, source: Source, reader: Reader, layout: Layout, key: int, place: Place) -> None:
        self.source, self.reader, self.layout, self.key, self.place = source, reader, layout, key, place

    def __iter__(self) -> Iterator[Step]:
        saved = self.place.stream or {"epoch": self.place.epoch, "samples": 0, "state": None}
        replays = self.place.stream is not None and not self.reader.stateful
        # A stream may carry anything from one epoch into the next, so a replay starts where the stream did.
        for epoch in itertools.count(self.place.first_epoch if replays else saved["epoch"]):
            resumed = epoch == saved["epoch"]
            position = saved["samples"] if resumed else 0
            samples = self._samples(epoch, 0 if replays else position, saved["state"] if resumed else None)
            if epoch < self.place.epoch:
                for _ in samples:
                    pass
            else:
                yield from self._steps(epoch, position, itertools.islice(samples, position if replays else 0, None))

    def _samples(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        reseed(derive(self.key, "epoch", epoch))
        samples = self.reader.read(epoch, state)
        for number in itertools.count(position):
            reseed(derive(self.key, "sample", epoch, number))
            try:
                yield next(samples)
            except StopIteration:
                return

    def _steps(self, epoch: int, position: int, samples: Iterator[Any]) -> Iterator[Step]:
        size = self.layout.batch_size
        step = list(itertools.islice(samples, size))
        if len(step) < size and position == 0:
            raise StagewiseError(
                f"In epoch {epoch}, the training stream ended after {len(step)} samples, which is less than one "
                f"step of {size}. Lower loader.batch_size, and let __iter__ start again after it has run out."
            )
        while len(step) == size:
            position += size
            state = self.reader.state() if self.reader.stateful else None
            batches = [self._collate(step, micro, epoch, position) for micro in self.layout.own]
            step = list(itertools.islice(samples, size))  # only the next step tells whether this is the last
            yield batches, len(step) < size, {"epoch": epoch, "samples": position, "state": state}

    def _collate(self, step: list[Any], micro: int, epoch: int, position: int) -> Any:
        size = self.layout.micro_batch_size
        samples = step[micro * size : (micro + 1) * size]
        reseed(derive(self.key, "collate", epoch, position, micro))
        parts = self.source.parts
        columns = [samples] if len(parts) == 1 else [list(column) for column in zip(*samples, strict=True)]
        return self.source.assemble([part.collate(own) for part, own in zip(parts, columns, strict=True)])


class StreamedBatches:
    def __init__(self, source: Source, layout: Layout, key: int, workers: int, pin_memory: bool) -> None:
        if len(source.parts) > 1 and (source.mode == "max_size" or len(set(part_batch_sizes(source, layout))) > 1):
            raise StagewiseError(
                "Streams can be combined only with equal batch sizes, in the modes min_size and max_size_cycle."
            )
        readers = [reader_for(part, derive(key, number)) for number, part in enumerate(source.parts)]
        self.reader = readers[0] if len(readers) == 1 else ZipReader(readers, source.mode != "min_size")
        self.source, self.layout, self.key = source, layout, key
        self.count, self.pin_memory = min(workers, 1), pin_memory
        self.workers: Workers | None = None
        self.steps: Iterator[Step] = iter(())

    def steps_in(self, epoch: int) -> int | None:
        """What the stream says of its length; only running out ends an epoch."""
        dataset = self.source.parts[0].dataset
        if len(self.source.parts) > 1:
            return None
        if isinstance(dataset, MixedStreams):
            return (dataset.samples_per_epoch or 0) // self.layout.batch_size or None
        return len(dataset) // self.layout.batch_size or None if isinstance(dataset, Sized) else None

    def rest_of_epoch(self, place: Place) -> Iterator[tuple[Iterator[Any], bool, Place]]:
        if self.workers is None:
            steps = _Steps(self.source, self.reader, self.layout, self.key, place)
            init = self.source.parts[0].worker_init
            self.workers = Workers(steps, None, self.count, pin_memory=self.pin_memory, init=init)
            self.steps = iter(self.workers)
        last = False
        while not last:
            batches, last, position = step = next(self.steps)
            if position["epoch"] > place.epoch:  # too little was left of the epoch for a step of a new size
                self.steps = itertools.chain([step], self.steps)
                return
            place = replace(place, step=place.step + 1, stream=position)
            yield iter(batches), last, place

    def close(self) -> None:
        if self.workers is not None:
            self.workers.close()
