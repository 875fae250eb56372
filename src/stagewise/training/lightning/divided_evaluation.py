"""An evaluation on several processes, with the same result as on one.

Each rank runs its shard of the batches, and records what each batch logs and adds to metrics. Then all ranks replay all
records in batch order. If a batch has any other side effect, such as appending to a list, that is undone, and each rank
validates the whole split.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.utilities import _no_grad_context
from torchmetrics import Metric, MetricCollection
from typing_extensions import override

from stagewise.config.schema.value_types import Split
from stagewise.data.seeds import GeneratorStates
from stagewise.errors import some_of
from stagewise.patches.replacing import replaced
from stagewise.training.lightning.evaluation_loop import EvaluationLoop, EvaluationSets
from stagewise.training.lightning.internals import user_objects
from stagewise.training.lightning.joined_logs import LogCall
from stagewise.training.parallel.fsdp.call_order import BlockMismatch
from stagewise.training.parallel.metric_parts import MetricParts, State, relink_collections
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.user_state.owners import Search
from stagewise.user_state.snapshot import Snapshot

log = logging.getLogger(__name__)


class Totals(Protocol):
    """The shared module's sums, which can be taken out and added back batch by batch."""

    def stateful_metrics(self) -> list[Metric]: ...

    def take_totals(self) -> Any: ...

    def add_totals(self, totals: Any) -> None: ...


@dataclass(frozen=True)
class _Record:
    """Everything that one batch has contributed."""

    set_index: int
    number: int
    calls: list[LogCall]
    metrics: dict[int, State]
    totals: Any


@dataclass(frozen=True)
class _RankResult:
    """The records of one rank."""

    records: list[_Record]
    generators: GeneratorStates | None  # after its last batch
    obstacle: str | None


class DividedEvaluationLoop(EvaluationLoop):
    """`in_lockstep` is for a sharded model, which all ranks must run together."""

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
        results = self.process_group.gather(self._run_own_batches(state, metrics))
        metrics.put_back()
        if obstacle := next((result.obstacle for result in results if result.obstacle), None):
            log.info("Each process validates the whole split, so that every sample counts once: %s.", obstacle)
            self.can_divide = False
            state.restore()
            # Earlier validations logged these with `LogCall`'s options, and Lightning raises if those change.
            for key in [key for key in self._results if key.startswith(("validation_step.", "on_validation_batch_"))]:
                del self._results[key]
            self._run_all()
        else:
            self._apply(results, metrics)
        return self.on_run_end()

    def _run_own_batches(self, state: Snapshot, metrics: MetricParts) -> _RankResult:
        totals = _totals(self.trainer.lightning_module)
        records: list[_Record] = []
        calls: list[LogCall] = []
        generators, obstacle = None, None

        def record_call(hook: str, name: str, value: Any, **options: Any) -> None:
            calls.append(LogCall.of(self._results, hook, name, value, options))

        try:
            with replaced(self._results, "log", record_call):
                for set_index, number, batch, counts in self._own_batches():
                    self._evaluation_step(batch, number, set_index, None)
                    record = _Record(set_index, number, calls.copy(), metrics.take(), totals and totals.take_totals())
                    calls.clear()
                    if counts:
                        records.append(record)
                        generators = GeneratorStates.now()
        except BlockMismatch:  # on all processes at once
            obstacle = "its batches run different blocks of the model"
            if totals:
                totals.take_totals()
        if metrics.obstacle:
            obstacle = f"the metric {metrics.obstacle} depends on the batches before"
        if changes := state.changes():
            obstacle = f"its batches change {some_of(map(state.describe, changes), 3)}"
        return _RankResult(records, generators, obstacle)

    def _own_batches(self) -> Iterator[tuple[int, int, Any, bool]]:
        for set_index, data in enumerate(self.sets):
            for number, batch, counts in data.share(self.process_group.rank, self.process_group.size, self.in_lockstep):
                yield set_index, number, batch, counts

    def _apply(self, results: list[_RankResult], metrics: MetricParts) -> None:
        module, connector = self.trainer.lightning_module, self.trainer._logger_connector
        records = sorted((record for result in results for record in result.records), key=_batch_order)
        for set_index in range(len(self.sets)):
            for record in (record for record in records if record.set_index == set_index):
                connector.on_batch_start(None, set_index if len(self.sets) > 1 else None)
                metrics.add(record.metrics)
                if totals := _totals(module):
                    totals.add_totals(record.totals)
                for call in record.calls:
                    call.make(self._results, module)
                connector.on_batch_end()
                connector.update_eval_step_metrics(record.number)
            relink_collections(module)
            self._store_dataloader_outputs()
        for result in results:  # the end hooks must draw random numbers as if after the last batch
            if result.generators and result.records[-1] is records[-1]:
                result.generators.restore()

    def _run_all(self) -> None:
        for set_index, data in enumerate(self.sets):
            for number, batch in enumerate(data):
                self._evaluation_step(batch, number, set_index, None)
            self._store_dataloader_outputs()


def run_evaluation(
    trainer: Trainer,
    module: LightningModule,
    datamodule: LightningDataModule | None,
    process_group: ProcessGroup,
    split: Split,
    sets: EvaluationSets,
    *,
    divides_batches: bool,
) -> dict[str, float] | None:
    """Return the metrics of `trainer.test` or `trainer.validate` over these sets; None if a set has no batch."""
    usual = trainer.test_loop if split == "test" else trainer.validate_loop
    loop = (
        EvaluationLoop(usual, process_group, sets)
        if process_group.size == 1 or not divides_batches
        else DividedEvaluationLoop(usual, process_group, sets, None, in_lockstep=True)
    )
    if split == "test":
        trainer.test_loop = loop
        results = trainer.test(module, datamodule=datamodule, verbose=False)
    else:
        trainer.validate_loop = loop
        results = trainer.validate(module, datamodule=datamodule, verbose=False)
    if not results or not all(data.sizes for data in loop.sets):
        return None
    return {name: value for result in results for name, value in result.items()}


class _NoFetcher:
    """A placeholder, as Lightning's step only checks its fetcher's class."""

    def teardown(self) -> None:
        pass


def _is_collection(value: Any) -> bool:
    return isinstance(value, MetricCollection)


def _batch_order(record: _Record) -> tuple[int, int]:
    return record.set_index, record.number


def _totals(module: Any) -> Totals | None:
    return module.running_evaluation() if hasattr(module, "running_evaluation") else None


def _metrics(module: LightningModule) -> list[Metric]:
    if totals := _totals(module):
        return totals.stateful_metrics()
    return [part for part in module.modules() if isinstance(part, Metric)]
