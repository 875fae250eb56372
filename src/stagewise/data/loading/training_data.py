"""A stage's training data: chooses how batches are loaded, and rebuilds the data when the settings ask for it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from stagewise.checkpoints.stage_entry import DataSignature
from stagewise.config.schema.settings import Settings
from stagewise.data.data_sources import DataSource, drawn_mixture, member_datasets
from stagewise.data.hugging_face import shuffle_seeds
from stagewise.data.loading.indexed import IndexedBatches, StatefulSampled
from stagewise.data.loading.loading_plan import LoadingPlan
from stagewise.data.loading.mix_members import MixMembers
from stagewise.data.loading.repeatability import REPEATABLE, try_first_sample, try_samples
from stagewise.data.loading.sharded import Gather, ShardedBatches
from stagewise.data.loading.streamed import StreamedBatches
from stagewise.data.loading.trial_batches import Group, trial_batches
from stagewise.data.loading.workers import iterate_within
from stagewise.data.orders import Sampled
from stagewise.data.own_generators import note_origins
from stagewise.data.past_data import order_key
from stagewise.data.position import BatchLayout, DataPosition, StepBatches, batch_layout, part_batch_sizes
from stagewise.data.ramped_data import DataAttributes, DataSchedule
from stagewise.data.seeds import derive_seed
from stagewise.data.splits import worker_count
from stagewise.errors import some_of

_REPLAY = (
    "The training stream has no state_dict, so a resume replays it up to its position. Add state_dict and "
    "load_state_dict to resume at once. (A shuffled Hugging Face stream needs loader.stream_shards instead, as its "
    "state_dict omits the shuffle buffer.)"
)

Batches = IndexedBatches | StreamedBatches | ShardedBatches


class ProcessContext(Protocol):
    """What the data needs to know of the process group."""

    rank: int
    accelerator: str

    def as_single_process(self) -> AbstractContextManager[None]: ...

    def gather(self, value: Any) -> list[Any]: ...


class ChangeWatcher(Protocol):
    """Detects changes that hooks make to the data, as opposed to those that loading makes."""

    def note_build(self) -> None: ...

    def follow(self, source: DataSource) -> None: ...

    def changed_by_hooks(self) -> bool: ...

    def note_load(self) -> None: ...


def build_epoch(settings: Settings, epoch: int) -> int:
    """The epoch for which the data in use at `epoch` was built."""
    every = settings.loader.rebuild_every_epochs
    return epoch // every * every if every else 0


class TrainingData:
    """Provides the batches of any step. User code sees it as `trainer.train_dataloader`.

    The user's data code runs as if there were one process, so that it does not shard the data itself.
    """

    def __init__(
        self,
        settings: Settings,
        source_for: Callable[[int], DataSource],
        position: DataPosition,
        processes: ProcessContext,
        schedule: DataSchedule,
        fingerprinted: Settings | None = None,
    ) -> None:
        """`source_for` gives the data as it is built for an epoch."""
        self.settings = settings
        self.fingerprinted = fingerprinted or settings
        self.schedule = schedule
        self.turn = 0  # the next one
        self.source_for = source_for
        self.processes = processes
        self.watcher: ChangeWatcher | None = None
        self.key = order_key(settings.seed, position)
        self.epoch = position.epoch
        self.first_epoch = position.first_epoch
        self.origins = dict(position.origins or {})  # of the data's own generators
        self.on_diverged: Callable[[], None] = lambda: None  # called if a stream resumes with different samples
        self.on_short_shard: Callable[[int], None] = lambda shard: None
        self.steps_per_epoch: int | None = None
        self._build()
        self.second_trial = None  # a resume compares with the checkpoint instead
        if self.trial and (position.epoch, position.step) == (position.first_epoch, 0):
            with processes.as_single_process():
                self.second_trial = try_first_sample(self.source)
        self.layouts = functools.cache(self._layout_of)
        batch_size = settings.loader.batch_size or self.source.parts[0].batch_size or settings.batch_size
        self.unramped_layout = self.layouts(batch_size)
        self.layout = self._layout_at(0)  # of the step that is under way, or else of the next
        self._find_members(position)
        self.batches = self._batches()

    def _layout_of(self, batch_size: int | None) -> BatchLayout:
        size = self.settings.resources.world_size
        return batch_layout(self.settings.loader, self.source, batch_size, self.processes.rank, size)

    def _layout_at(self, turn: int, schedule: DataSchedule | None = None) -> BatchLayout:
        return self.layouts((schedule or self.schedule).batch_size(turn, self.unramped_layout.batch_size))

    def _find_members(self, position: DataPosition) -> None:
        mixture = drawn_mixture(self.source)
        with self.processes.as_single_process():
            self.members = MixMembers(mixture, self.fingerprinted, position) if mixture else None

    def watch(self, watcher: ChangeWatcher) -> None:
        """Check for changes to the data before each load. This is only needed if the user has hooks."""
        self.watcher = watcher
        watcher.follow(self.source)

    def _build(self) -> None:
        if self.watcher:
            self.watcher.note_build()
        with self.processes.as_single_process():
            self.source = self._new_source()
            self.attributes = DataAttributes(self.source)
            self.sizes = [len(part.dataset) for part in self.source.parts if part.order is not None]
            self.trial = try_samples(self.source) if len(self.sizes) == len(self.source.parts) else None
        if self.trial:
            self.origins.update({**self.trial.origins, **self.origins})
        self._follow_samplers(self.source, max(self.first_epoch, build_epoch(self.settings, self.epoch)))
        if self.watcher:
            self.watcher.follow(self.source)

    def _new_source(self) -> DataSource:
        source = self.source_for(build_epoch(self.settings, self.epoch))
        self._note_origins(source)
        return source

    def _note_origins(self, source: DataSource) -> None:
        note_origins(source, self.origins, rebuilt_at=build_epoch(self.settings, self.epoch))

    def _follow_samplers(self, source: DataSource, epoch: int) -> None:
        """Wrap the stateful samplers, whose state is that at the start of `epoch`."""
        for number in self.trial.stateful_samplers if self.trial else ():
            part = source.parts[number]
            assert isinstance(part.order, Sampled)
            part.order = StatefulSampled(part.order, derive_seed(self.key, number, 0), epoch)

    def share_origins(self) -> None:
        """Use rank 0's seeds for the data's own generators in all processes, as they may come from the clock."""
        first = self.processes.gather(self.origins)[0]
        if first != self.origins:
            self.origins.update(first)
            self._note_origins(self.source)
            self.batches = self._batches()

    def _batches(self) -> Batches:
        workers, pin_memory = worker_count(self.settings, self.source), self.processes.accelerator == "cuda"
        with self.processes.as_single_process():
            return self._batches_of(self.source, self._plan(), workers, pin_memory, self.processes.gather)

    def _plan(self) -> LoadingPlan:
        return LoadingPlan(self.key, self.schedule, self._layout_at, self.members.uses if self.members else [])

    def _batches_of(
        self, source: DataSource, plan: LoadingPlan, workers: int, pin_memory: bool, gather: Gather
    ) -> Batches:
        if all(part.order is not None for part in source.parts):
            return IndexedBatches(source, plan, workers, pin_memory)
        if shards := self.settings.loader.stream_shards:
            return ShardedBatches(source, plan, shards, workers, gather, self._note_diverged, self._note_short_shard)
        return StreamedBatches(source, plan, workers, pin_memory, self._note_diverged)

    def _note_diverged(self) -> None:
        self.on_diverged()

    def _note_short_shard(self, shard: int) -> None:
        self.on_short_shard(shard)

    @contextmanager
    def _loading(self, *, within_epoch: bool) -> Iterator[None]:
        if self.watcher and self.watcher.changed_by_hooks():
            self.batches.note_change(within_epoch=within_epoch)
        with self.processes.as_single_process():
            yield
        if self.watcher:
            self.watcher.note_load()

    def enter(self, position: DataPosition) -> None:
        """Begin or continue an epoch, and rebuild the data if that is due."""
        epoch = position.epoch
        is_new = build_epoch(self.settings, epoch) != build_epoch(self.settings, self.epoch)
        self.epoch = epoch
        if is_new:
            self.batches.close()
            with self.processes.as_single_process():
                for part in self.source.parts:
                    if isinstance(part.order, StatefulSampled):  # the next build may use the same sampler
                        part.order.catch_up(epoch)
            self._build()
            self._find_members(DataPosition.start_of(epoch, position.origin))
            self.batches = self._batches()
        with self._loading(within_epoch=False):
            self._take_layout(self._layout_at(self.turn), position)

    def _take_layout(self, layout: BatchLayout, position: DataPosition) -> None:
        self.layout = layout
        self.steps_per_epoch = self.batches.steps_in(position, layout.batch_size)

    def steps_in_epochs(self, start: DataPosition, first_step: int, epochs: int) -> float:
        """Return the steps of so many epochs from a position, if each is as long as the current one."""
        samples = self.batches.samples_in(self.epoch)
        if self.schedule.batch_sizes is None or not samples:
            return epochs * (self.steps_per_epoch or math.inf)
        step, epoch, read = first_step, 0, start.samples
        while (epoch, read) < (epochs, start.samples):
            size = int(self.schedule.batch_sizes.at(step))
            step, epoch, read = (step + 1, epoch, read + size) if read + size <= samples else (step, epoch + 1, 0)
        return step - first_step

    def rest_of_epoch(self, position: DataPosition) -> Iterator[StepBatches]:
        built_for = build_epoch(self.settings, position.epoch)
        if built_for > position.first_epoch:  # a stream's history ends where it is rebuilt
            position = replace(position, first_epoch=built_for, stream=None, mixed=None, members=None)
        if self.watcher:
            self.batches.renew_workers()  # as a plain loader does, so that they see all that hooks have done
            self.enter(position)
        loading = partial(self._loading, within_epoch=True)
        is_indexed = isinstance(self.batches, IndexedBatches)  # a stream loads a step at once
        steps = self.batches.rest_of_epoch(position, self.turn)
        for step in iterate_within(self.processes.as_single_process if is_indexed else loading, steps):
            if step.layout != self.layout:
                with self.processes.as_single_process():
                    self._take_layout(step.layout, position)
            self.turn, position = self.turn + 1, step.position_after
            yield step._replace(micro_batches=iterate_within(loading, step.micro_batches)) if is_indexed else step

    def indices_at(self, position: DataPosition, step: int) -> list[list[Any]] | None:
        """Return each dataset's indices for the step after `step`, in the current epoch, or None for a stream."""
        if not isinstance(self.batches, IndexedBatches):
            return None
        with self.processes.as_single_process():
            return self.batches.indices_at(position, self.schedule.turn_of(step))

    def mixture_metrics(self, position: DataPosition, step: int) -> dict[str, float]:
        """Return the shares and passes of a Mix's members after a step. Every process must call this."""
        if self.members is None:
            return {}
        position = self.batches.whole_position(position) if isinstance(self.batches, ShardedBatches) else position
        return self.members.metrics(position, self.schedule.ramps, step - 1)

    def trial_batches(self, groups: Sequence[Group]) -> list[Any] | None:
        """Return a batch for each group of the epoch's first samples, or None. Training does not advance."""
        with self.processes.as_single_process():
            return trial_batches(self.source, part_batch_sizes(self.source, self.layout), self.key, self.epoch, groups)

    def position_to_save(self, position: DataPosition) -> DataPosition:
        """Return the position for a checkpoint. Every process must call this, as each knows only its own shards."""
        members = self.members.described(self._plan().division_key) if self.members else None
        position = replace(position, origins=self.origins or None, members=members)
        return self.batches.whole_position(position) if isinstance(self.batches, ShardedBatches) else position

    def signature(self) -> DataSignature:
        """Return values that identify this data, for comparison with a checkpoint or with other processes."""
        digests, sketches = (self.trial.digests, self.trial.sketches) if self.trial else ([], [])
        if isinstance(self.batches, ShardedBatches):  # the processes have no samples in common to compare
            streams = [member for part in self.source.parts for member in member_datasets(part.dataset)]
            digests = [seed for stream in streams for seed in shuffle_seeds(stream)]
        generation = build_epoch(self.settings, self.epoch)
        return {"generation": generation, "sizes": self.sizes, "digests": digests, "sketches": sketches}

    def why_unrepeatable(self, position: DataPosition) -> str | None:
        """Return why a resume would get different samples, and the remedy; or None if the trial finds no problem."""
        with self.processes.as_single_process():
            if isinstance(self.batches, IndexedBatches):
                return self._why_indexed_is_unrepeatable()
            if position.stream is not None or self.batches.steps_from(position, 0, from_beginning=True).can_resume():
                return None
        names = [type(member).__name__ for part in self.source.parts for member in member_datasets(part.dataset)]
        return (
            f"The training stream ({some_of(names)}) gives different samples on each read, so a resume or several "
            f"processes would repeat some samples and skip others. {REPEATABLE}"
        )

    def _why_indexed_is_unrepeatable(self) -> str | None:
        if self.trial is None:
            return None
        second = self.second_trial or self.trial
        if second.orders != self.trial.orders:
            return (
                "The training sampler gives a different order in each process, so a resume or several processes would "
                f"repeat some samples and skip others. {REPEATABLE}"
            )
        if not self.trial.batches_repeat or second.first_batch != self.trial.first_batch:
            return (
                "A training sample comes out differently each time it is loaded under the same seed, so the result "
                f"would depend on workers and interruptions. Loading must not modify the dataset. {REPEATABLE}"
            )
        return None

    def samples_left_out(self) -> int:
        """Return how many of the current epoch's samples do not fill a step; 0 for a stream or several datasets."""
        if not isinstance(self.batches, IndexedBatches) or len(self.source.parts) > 1:
            return 0
        return self.batches.left_over

    def notices(self) -> Iterator[str]:
        """Yield notices about loading that is slower than it could be, or that the user may not expect."""
        own_size = self.source.parts[0].batch_size
        if self.source.parts[0].prebatched:
            yield f"The training loader makes its own batches; a step takes {self.layout.batch_size} of them."
        elif own_size not in (None, self.layout.batch_size):
            yield f"loader.batch_size ({self.layout.batch_size}) replaces the DataLoader's own ({own_size})."
        if isinstance(self.batches, ShardedBatches):
            yield from self._notices_of_shards(self.batches)
        elif isinstance(self.batches, StreamedBatches):
            if not self.batches.has_state:
                yield _REPLAY
            if worker_count(self.settings, self.source) > 1:
                yield "The training stream is read by one worker. To read it with more, set loader.stream_shards."

    def _notices_of_shards(self, batches: ShardedBatches) -> Iterator[str]:
        if not batches.has_state:
            yield _REPLAY
        own, shards = len(batches.own_shards), batches.layout.shards
        remedy = "Make batch_size and stream_shards multiples of the number of processes times workers."
        if own * self.layout.processes > shards:
            yield f"Each process reads {own} of the stream's {shards} shards, so the processes overlap. {remedy}"
        elif batches.count < worker_count(self.settings, self.source):
            yield f"The training stream is read by {batches.count} worker(s) in each process. {remedy}"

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
        """Iterate over an epoch's micro-batches for user code, without advancing training."""
        return iterate_within(self.processes.as_single_process, self._one_epoch())

    def _one_epoch(self) -> Iterator[Any]:
        source = self._new_source()
        self._follow_samplers(source, self.epoch)
        held = self.schedule.held_at(max(0, self.turn - 1))
        plan = LoadingPlan(self.key, held, partial(self._layout_at, schedule=held), [[] for _ in self._plan().uses])
        batches = self._batches_of(source, plan, 0, False, lambda value: [value])
        try:
            for step in batches.rest_of_epoch(DataPosition.start_of(self.epoch, origin=0), 0):
                yield from step.micro_batches
        finally:
            batches.close()
