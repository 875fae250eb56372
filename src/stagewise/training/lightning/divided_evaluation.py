"""Validation during training on several processes, with the result of one.

Each process runs its share of the batches, and notes what each batch logs and adds to metrics. Then all processes
apply all of those notes in the order of the batches. If a batch leaves anything else behind, such as an entry in a
list, that is undone, and each process validates the whole split.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from lightning.pytorch import LightningModule
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.utilities import _no_grad_context
from torchmetrics import Metric, MetricCollection
from typing_extensions import override

from stagewise.data.seeds import GeneratorStates
from stagewise.errors import some_of
from stagewise.patches.replacing import replaced
from stagewise.training.lightning.evaluation_loop import EvaluationLoop, EvaluationSets
from stagewise.training.lightning.internals import user_objects
from stagewise.training.lightning.joined_logs import LogCall
from stagewise.training.parallel.fsdp.call_order import OtherBlocks
from stagewise.training.parallel.metric_parts import MetricParts, State, relink_collections
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.user_state.owners import Search
from stagewise.user_state.snapshot import Snapshot

log = logging.getLogger(__name__)


class Totals(Protocol):
    """The shared module's sums, which it can give up and take back batch by batch."""

    def stateful_metrics(self) -> list[Metric]: ...

    def take_totals(self) -> Any: ...

    def add_totals(self, totals: Any) -> None: ...


@dataclass(frozen=True)
class _Note:
    """All that one batch has contributed."""

    set_index: int
    number: int
    calls: list[LogCall]
    metrics: dict[int, State]
    totals: Any


@dataclass(frozen=True)
class _Share:
    """What one process has found."""

    notes: list[_Note]
    generators: GeneratorStates | None  # after the last of them
    obstacle: str | None


class DividedEvaluationLoop(EvaluationLoop):
    """`in_lockstep` is for a model that runs only on all processes at once."""

    def __init__(
        self,
        usual: _EvaluationLoop,
        process_group: ProcessGroup,
        source: EvaluationSets,
        precision: str | None,
        *,
        in_lockstep: bool,
    ) -> None:
        super().__init__(usual, process_group, source, precision)
        self.in_lockstep = in_lockstep
        self.can_divide = True

    @override
    def run_batches(self) -> Any:
        return self._run_divided() if self.can_divide else super().run_batches()

    @_no_grad_context
    def _run_divided(self) -> Any:
        self.setup_data()
        self._logged_outputs = []
        self.batch_progress.reset_on_run()
        self._data_fetcher = _NoFetcher()  # type: ignore[assignment]
        self.on_run_start()
        module = self.trainer.lightning_module
        metrics = MetricParts(_metrics(module))
        taken_apart = set(map(id, metrics.metrics))
        state = Snapshot(
            user_objects(self.trainer), Search(leave_out=lambda one: id(one) in taken_apart or _is_collection(one))
        )
        shares = self.process_group.gather(self._own_share(state, metrics))
        metrics.put_back()
        if obstacle := next((share.obstacle for share in shares if share.obstacle), None):
            log.info("Each process validates the whole split, so that every sample counts once: %s.", obstacle)
            self.can_divide = False
            state.restore()
            # Earlier validations have logged these with `LogCall`'s options, and Lightning refuses others for a name.
            for key in [key for key in self._results if key.startswith(("validation_step.", "on_validation_batch_"))]:
                del self._results[key]
            self._run_all()
        else:
            self._apply(shares, metrics)
        return self.on_run_end()

    def _own_share(self, state: Snapshot, metrics: MetricParts) -> _Share:
        totals = _totals(self.trainer.lightning_module)
        notes: list[_Note] = []
        calls: list[LogCall] = []
        generators, obstacle = None, None

        def note_call(hook: str, name: str, value: Any, **options: Any) -> None:
            calls.append(LogCall.of(self._results, hook, name, value, options))

        try:
            with replaced(self._results, "log", note_call):
                for set_index, number, batch, counts in self._own_batches():
                    self._evaluation_step(batch, number, set_index, None)
                    note = _Note(set_index, number, calls.copy(), metrics.take(), totals and totals.take_totals())
                    calls.clear()
                    if counts:
                        notes.append(note)
                        generators = GeneratorStates.now()
        except OtherBlocks:  # on all processes at once
            obstacle = "its batches run different blocks of the model"
            if totals:
                totals.take_totals()
        if metrics.obstacle:
            obstacle = f"the metric {metrics.obstacle} depends on the batches before"
        if changes := state.changes():
            obstacle = f"its batches change {some_of(map(state.describe, changes), 3)}"
        return _Share(notes, generators, obstacle)

    def _own_batches(self) -> Iterator[tuple[int, int, Any, bool]]:
        for set_index, data in enumerate(self.sets):
            for number, batch, counts in data.share(self.process_group.rank, self.process_group.size, self.in_lockstep):
                yield set_index, number, batch, counts

    def _apply(self, shares: list[_Share], metrics: MetricParts) -> None:
        module, connector = self.trainer.lightning_module, self.trainer._logger_connector
        notes = sorted((note for share in shares for note in share.notes), key=_place)
        for set_index in range(len(self.sets)):
            for note in (note for note in notes if note.set_index == set_index):
                connector.on_batch_start(None, set_index if len(self.sets) > 1 else None)
                metrics.add(note.metrics)
                if totals := _totals(module):
                    totals.add_totals(note.totals)
                for call in note.calls:
                    call.make(self._results, module)
                connector.on_batch_end()
                connector.update_eval_step_metrics(note.number)
            relink_collections(module)
            self._store_dataloader_outputs()
        for share in shares:  # what the hooks at the end draw follows the last batch
            if share.generators and share.notes[-1] is notes[-1]:
                share.generators.restore()

    def _run_all(self) -> None:
        for set_index, data in enumerate(self.sets):
            for number, batch in enumerate(data):
                self._evaluation_step(batch, number, set_index, None)
            self._store_dataloader_outputs()


class _NoFetcher:
    """Lightning's step asks its fetcher only for its class."""

    def teardown(self) -> None:
        pass


def _is_collection(value: Any) -> bool:
    return isinstance(value, MetricCollection)


def _place(note: _Note) -> tuple[int, int]:
    return note.set_index, note.number


def _totals(module: Any) -> Totals | None:
    return module.running_evaluation() if hasattr(module, "running_evaluation") else None


def _metrics(module: LightningModule) -> list[Metric]:
    if totals := _totals(module):
        return totals.stateful_metrics()
    return [part for part in module.modules() if isinstance(part, Metric)]
