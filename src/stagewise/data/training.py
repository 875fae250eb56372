"""A stage's training data: the right kind of batches, rebuilt when the settings ask for it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from stagewise.config.schema import Settings
from stagewise.data.indexed import IndexedBatches
from stagewise.data.place import Place, make_layout
from stagewise.data.seeds import derive, own_generators
from stagewise.data.sources import Source
from stagewise.data.splits import worker_count
from stagewise.data.streamed import StreamedBatches
from stagewise.errors import some_of


def generation(settings: Settings, epoch: int) -> int:
    """The epoch for which the data in use at `epoch` was built."""
    every = settings.loader.rebuild_every_epochs
    return epoch // every * every if every else 0


class TrainingData:
    """Also what the user's code finds as `trainer.train_dataloader`."""

    def __init__(
        self,
        settings: Settings,
        source_for: Callable[[int], Source],
        place: Place,
        rank: int,
        pin_memory: bool,
    ) -> None:
        self.settings, self.source_for, self.pin_memory = settings, source_for, pin_memory
        self.key = derive(settings.seed, "order", place.origin)
        self.epoch = place.epoch
        self.source = source_for(generation(settings, place.epoch))
        self.layout = make_layout(settings.loader, self.source, rank, settings.resources.world_size)
        self.batches = self._batches()

    def _batches(self) -> IndexedBatches | StreamedBatches:
        kind = StreamedBatches if any(part.order is None for part in self.source.parts) else IndexedBatches
        return kind(self.source, self.layout, self.key, worker_count(self.settings, self.source), self.pin_memory)

    def enter(self, epoch: int) -> None:
        if generation(self.settings, epoch) != generation(self.settings, self.epoch):
            self.batches.close()
            self.source = self.source_for(generation(self.settings, epoch))
            self.batches = self._batches()
        self.epoch = epoch

    @property
    def steps_per_epoch(self) -> int | None:
        return self.batches.steps_in(self.epoch)

    def rest_of_epoch(self, place: Place) -> Iterator[tuple[Iterator[Any], bool, Place]]:
        built_for = generation(self.settings, place.epoch)
        if built_for > place.first_epoch:  # a stream's history ends where it is rebuilt
            place = replace(place, first_epoch=built_for, stream=None)
        return self.batches.rest_of_epoch(place)

    def notices(self) -> Iterator[str]:
        """Where the promises cannot hold as they stand, or cost more than usual."""
        own_size = self.source.parts[0].batch_size
        if self.source.parts[0].prebatched:
            yield f"The training loader makes its own batches; a step takes {self.layout.batch_size} of them."
        elif own_size not in (None, self.layout.batch_size):
            yield f"loader.batch_size ({self.layout.batch_size}) replaces the DataLoader's own ({own_size})."
        if isinstance(self.batches, IndexedBatches):
            samplers = [getattr(part.order, "sampler", None) for part in self.source.parts]
            names = [name for part in self.source.parts for name in own_generators(part.dataset)]
            names += [
                name for sampler in samplers for name in own_generators(sampler, 0) if not name.endswith(".generator")
            ]
            if names:
                yield (
                    f"An exact resume cannot be promised: {some_of(names)} is a random generator of its own. "
                    "Draw from the global generators of torch, NumPy or Python, or seed it from the index."
                )
            return
        if not self.batches.reader.stateful:
            yield (
                "The training stream has no state_dict, so a resume replays it up to its place. That is exact "
                "only if the stream repeats itself. Add state_dict and load_state_dict to resume at once."
            )
        if worker_count(self.settings, self.source) > 1:
            yield "The training stream is read by one worker: its order would depend on the number of more."
        if self.layout.processes > 1:
            yield "Each process reads the whole training stream and keeps its share; it must not shard itself."

    def close(self) -> None:
        self.batches.close()

    @property
    def dataset(self) -> Any:
        return self.source.parts[0].dataset

    @property
    def batch_size(self) -> int:
        return self.layout.micro_batch_size

    def __len__(self) -> int:
        if self.steps_per_epoch is None:
            raise TypeError("The training stream has no length.")
        return self.steps_per_epoch * self.layout.accumulation

    def __iter__(self) -> Iterator[Any]:
        """An epoch's micro-batches for user code that looks at the data; training does not move."""
        batches = type(self.batches)(
            self.source_for(generation(self.settings, self.epoch)), self.layout, self.key, 0, False
        )
        for micro_batches, _, _ in batches.rest_of_epoch(Place(0, self.epoch, self.epoch, 0)):
            yield from micro_batches
