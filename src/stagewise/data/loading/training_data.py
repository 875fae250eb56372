"""A stage's training data: the right kind of batches, rebuilt when the settings ask for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from stagewise.checkpoints.stage_entry import DataSignature
from stagewise.config.schema.settings import Settings
from stagewise.data.hugging_face import shuffle_seeds
from stagewise.data.loading.indexed import IndexedBatches
from stagewise.data.loading.sharded import Gather, ShardedBatches
from stagewise.data.loading.streamed import StreamedBatches
from stagewise.data.loading.trial_batches import Group, trial_batches
from stagewise.data.loading.trials import try_samples
from stagewise.data.loading.workers import iterate_within
from stagewise.data.position import DataPosition, StepBatches, batch_layout, part_batch_sizes
from stagewise.data.seeds import derive_seed, private_generators
from stagewise.data.shards import ShardLayout
from stagewise.data.sources import DataSource, member_datasets
from stagewise.data.splits import worker_count
from stagewise.errors import some_of

_INEXACT = "An exact resume cannot be promised"
_REPLAY = (
    "The training stream has no state_dict, so a resume replays it up to its place. (That of a shuffled Hugging Face "
    "stream leaves its buffer out, and counts as none without loader.stream_shards.) That is exact only if the stream "
    "repeats itself. Add state_dict and load_state_dict to resume at once."
)

Batches = IndexedBatches | StreamedBatches | ShardedBatches


class ProcessContext(Protocol):
    """What the data needs to know of the process group."""

    rank: int
    accelerator: str

    def as_single_process(self) -> AbstractContextManager[None]: ...

    def gather(self, value: Any) -> list[Any]: ...


class ChangeWatcher(Protocol):
    """Tells what hooks have changed in the data from what loading has."""

    def note_build(self) -> None: ...

    def follow(self, source: DataSource) -> None: ...

    def changed_by_hooks(self, *, within_epoch: bool) -> bool: ...

    def note_load(self) -> None: ...


def build_epoch(settings: Settings, epoch: int) -> int:
    """The epoch for which the data in use at `epoch` was built."""
    every = settings.loader.rebuild_every_epochs
    return epoch // every * every if every else 0


class TrainingData:
    """Gives the batches of any step. It is also what the user's code finds as `trainer.train_dataloader`.

    All of the user's data code runs as if there were one process, so that none of it takes a share of its own.
    """

    def __init__(
        self,
        settings: Settings,
        source_for: Callable[[int], DataSource],
        position: DataPosition,
        processes: ProcessContext,
    ) -> None:
        """`source_for` gives the data as it is built for an epoch."""
        self.settings = settings
        self.source_for = source_for
        self.processes = processes
        self.watcher: ChangeWatcher | None = None
        self.key = derive_seed(settings.seed, "order", position.origin)
        self.epoch = position.epoch
        self.steps_per_epoch: int | None = None
        self._build()
        self.layout = batch_layout(settings.loader, self.source, processes.rank, settings.resources.world_size)
        self.batches = self._batches()

    def watch(self, watcher: ChangeWatcher) -> None:
        """Look for changes before each load. That is only needed where the user has hooks."""
        self.watcher = watcher
        watcher.follow(self.source)

    def _build(self) -> None:
        if self.watcher:
            self.watcher.note_build()
        with self.processes.as_single_process():
            self.source = self.source_for(build_epoch(self.settings, self.epoch))
            self.sizes = [len(part.dataset) for part in self.source.parts if part.order is not None]
            self.trial = try_samples(self.source) if len(self.sizes) == len(self.source.parts) else None
        if self.watcher:
            self.watcher.follow(self.source)

    def _batches(self) -> Batches:
        workers, pin_memory = worker_count(self.settings, self.source), self.processes.accelerator == "cuda"
        with self.processes.as_single_process():
            return self._batches_of(self.source, workers, pin_memory, self.processes.gather)

    def _batches_of(self, source: DataSource, workers: int, pin_memory: bool, gather: Gather) -> Batches:
        if all(part.order is not None for part in source.parts):
            return IndexedBatches(source, self.layout, self.key, workers, pin_memory)
        if shards := self.settings.loader.stream_shards:
            return ShardedBatches(source, ShardLayout(self.layout, shards), self.key, workers, pin_memory, gather)
        return StreamedBatches(source, self.layout, self.key, workers, pin_memory)

    @contextmanager
    def _loading(self, *, within_epoch: bool) -> Iterator[None]:
        if self.watcher and self.watcher.changed_by_hooks(within_epoch=within_epoch):
            self.batches.note_change(within_epoch=within_epoch)
        with self.processes.as_single_process():
            yield
        if self.watcher:
            self.watcher.note_load()

    def enter(self, epoch: int) -> int | None:
        """Begin an epoch, and rebuild the data if that is due. Returns the epoch's steps, if they are known."""
        is_new = build_epoch(self.settings, epoch) != build_epoch(self.settings, self.epoch)
        self.epoch = epoch
        if is_new:
            self.batches.close()
            self._build()
            self.batches = self._batches()
        with self._loading(within_epoch=False):
            self.steps_per_epoch = self.batches.steps_in(epoch)
        return self.steps_per_epoch

    def rest_of_epoch(self, position: DataPosition) -> Iterator[StepBatches]:
        built_for = build_epoch(self.settings, position.epoch)
        if built_for > position.first_epoch:  # a stream's history ends where it is rebuilt
            position = replace(position, first_epoch=built_for, stream=None)
        if self.watcher:
            self.batches.renew_workers()  # as a plain loader does, so that they see all that hooks have done
            self.enter(position.epoch)
        loading = partial(self._loading, within_epoch=True)
        steps = self.batches.rest_of_epoch(position)
        if not isinstance(self.batches, IndexedBatches):  # a stream loads a step at once
            yield from iterate_within(loading, steps)
            return
        for step in iterate_within(self.processes.as_single_process, steps):
            yield StepBatches(iterate_within(loading, step.micro_batches), step.ends_epoch, step.position_after)

    def indices_at(self, position: DataPosition) -> list[list[Any]] | None:
        """By dataset, the indices of the step that starts there, in the current epoch. A stream has none."""
        if not isinstance(self.batches, IndexedBatches):
            return None
        with self.processes.as_single_process():
            return self.batches.indices_at(position)

    def trial_batches(self, groups: Sequence[Group]) -> list[Any] | None:
        """A batch for each group of the epoch's first samples. Training does not move.

        None if the data cannot give them soon, or the loader makes its own batches.
        """
        with self.processes.as_single_process():
            return trial_batches(self.source, part_batch_sizes(self.source, self.layout), self.key, self.epoch, groups)

    def position_to_save(self, position: DataPosition) -> DataPosition:
        """All processes call this, as each knows only where its own shards stand."""
        return self.batches.whole_position(position) if isinstance(self.batches, ShardedBatches) else position

    def signature(self) -> DataSignature:
        """What tells this data from other data, for a checkpoint or for the other processes."""
        digests = []
        if self.trial and self.trial.samples_repeat and self.trial.order_repeats:
            digests = self.trial.digests
        if isinstance(self.batches, ShardedBatches):  # the processes have no samples in common to compare
            streams = [member for part in self.source.parts for member in member_datasets(part.dataset)]
            digests = [seed for stream in streams for seed in shuffle_seeds(stream)]
        return {"generation": build_epoch(self.settings, self.epoch), "sizes": self.sizes, "digests": digests}

    def samples_left_out(self) -> int:
        """Those of the current epoch that fill no whole step. Of a stream, that is not known."""
        if not isinstance(self.batches, IndexedBatches) or len(self.source.parts) > 1:
            return 0
        return self.batches.left_over

    def notices(self) -> Iterator[str]:
        """Where the promises cannot hold as they stand, or cost more than usual."""
        own_size = self.source.parts[0].batch_size
        if self.source.parts[0].prebatched:
            yield f"The training loader makes its own batches; a step takes {self.layout.batch_size} of them."
        elif own_size not in (None, self.layout.batch_size):
            yield f"loader.batch_size ({self.layout.batch_size}) replaces the DataLoader's own ({own_size})."
        if isinstance(self.batches, IndexedBatches):
            yield from self._notices_of_randomness()
        elif isinstance(self.batches, ShardedBatches):
            yield from self._notices_of_shards(self.batches)
        else:
            if not self.batches.reader.stateful:
                yield _REPLAY
            if worker_count(self.settings, self.source) > 1:
                yield "The training stream is read by one worker. To read it with more, set loader.stream_shards."

    def _notices_of_shards(self, batches: ShardedBatches) -> Iterator[str]:
        if not batches.has_state:
            yield _REPLAY
        own, shards = len(batches.own_shards), batches.layout.shards
        remedy = "Let both batch_size and stream_shards be multiples of the processes times their workers."
        if own * self.layout.processes > shards:
            yield f"Each process reads {own} of the stream's {shards} shards, which is more than its share. {remedy}"
        elif batches.count < worker_count(self.settings, self.source):
            yield f"The training stream is read by {batches.count} worker(s) in each process. {remedy}"

    def _notices_of_randomness(self) -> Iterator[str]:
        remedy = "Draw from the global generators of torch, NumPy or Python, or seed it from the index."
        samplers = [getattr(part.order, "sampler", None) for part in self.source.parts]
        names = [name for part in self.source.parts for name in private_generators(part.dataset)]
        names += [
            name for sampler in samplers for name in private_generators(sampler, 0) if not name.endswith(".generator")
        ]
        if names:
            yield f"{_INEXACT}: {some_of(names)} is a random generator of its own. {remedy}"
        elif self.trial and not self.trial.samples_repeat:
            yield f"{_INEXACT}: a sample comes out differently each time, by a generator of its own. {remedy}"
        elif self.trial and not self.trial.order_repeats:
            yield (
                f"{_INEXACT}: the sampler gives another order each time it is run through. Take the epoch from "
                "set_epoch(epoch), and randomness from that or from the global generators."
            )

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
        return iterate_within(self.processes.as_single_process, self._one_epoch())

    def _one_epoch(self) -> Iterator[Any]:
        source = self.source_for(build_epoch(self.settings, self.epoch))
        batches = self._batches_of(source, 0, False, lambda value: [value])
        try:
            for step in batches.rest_of_epoch(DataPosition.start_of(self.epoch, origin=0)):
                yield from step.micro_batches
        finally:
            batches.close()
