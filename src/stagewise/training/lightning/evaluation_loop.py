"""Lightning's evaluation loop over Stagewise's batches, during training and after it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import Split
from stagewise.data.loading.evaluation_data import EvaluationData
from stagewise.data.seeds import derive_seed
from stagewise.data.sources import DataSource
from stagewise.data.splits import LOADER_METHODS, source_of, worker_count
from stagewise.errors import StagewiseError
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.parallel.process_group import ProcessGroup

_SAME_WEIGHTS = ("32-true", "bf16-mixed", "16-mixed")


def lacking(module: LightningModule, provider: Any, settings: Settings, split: Split) -> str | None:
    """Why the split cannot be evaluated, if it cannot."""
    step = "test_step" if split == "test" else "validation_step"
    if not settings.has_split(split):
        return f"there is no {split} split"
    if not is_overridden(step, module):
        return f"{type(module).__name__} has no {step}"
    if isinstance(provider, LightningModule | LightningDataModule) and not is_overridden(
        LOADER_METHODS[split], provider
    ):
        return f"{type(provider).__name__} has no {LOADER_METHODS[split]}"
    return None


def evaluation_sets(
    provider: Any, settings: Settings, split: Split, process_group: ProcessGroup, limit: int | None = None
) -> dict[str, EvaluationData]:
    with process_group.rank_zero_first():
        return _evaluation_sets(source_of(provider, settings, split), settings, split, process_group, limit)


def _evaluation_sets(
    source: DataSource, settings: Settings, split: Split, process_group: ProcessGroup, limit: int | None
) -> dict[str, EvaluationData]:
    section = settings.test if split == "test" else settings.validation
    loader = settings.loader
    usual = loader.micro_batch_size or (loader.batch_size or 1) // settings.resources.world_size or 1
    sets = {
        name: EvaluationData(
            part,
            section.batch_size or part.batch_size or usual,
            derive_seed(settings.seed, split),
            workers=worker_count(settings, source),
            pin_memory=process_group.accelerator == "cuda",
            limit=limit,
            as_single_process=process_group.as_single_process,
        )
        for name, part in zip(source.names, source.parts, strict=True)
    }
    if any(data.numbers == [] for data in sets.values()):
        raise StagewiseError(f"The {split} split is empty. If there is none, write data.splits.{split}: null.")
    return sets


class EvaluationLoop(_EvaluationLoop):
    def __init__(
        self,
        usual: _EvaluationLoop,
        process_group: ProcessGroup,
        provider: Any,
        provide: Callable[[], dict[str, EvaluationData]],
    ) -> None:
        super().__init__(usual.trainer, usual._trainer_fn, usual._stage, False, usual.inference_mode)
        self.process_group, self.provider, self.provide = process_group, provider, provide
        self.sets: list[EvaluationData] = []
        self.precision: str | None = None

    def setup_data(self) -> None:
        if not self.sets:
            named = self.provide()
            self.sets = list(named.values())
            module = self.trainer.lightning_module
            if isinstance(module, SharedModule):
                module.set_names = list(named)
                module.sharded = all(len(data.numbers or ()) >= self.process_group.size > 1 for data in self.sets)
                for data in self.sets if module.sharded else ():
                    data.keep_share(self.process_group.rank, self.process_group.size)
        self._data_source.instance = self.sets if len(self.sets) > 1 else self.sets[0]
        with self._alone():
            super().setup_data()

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, *rest: Any) -> None:
        # Lightning guesses a batch's size from its first entry, and weighs the metrics by that guess.
        connector = self.trainer._logger_connector
        start_batch = connector.on_batch_start

        def start_with_size(*args: Any) -> None:
            start_batch(*args)
            self._results.batch_size = self.sets[dataloader_idx].sizes[batch_idx]

        with _replaced(connector, "on_batch_start", start_with_size):
            super()._evaluation_step(batch, batch_idx, dataloader_idx, *rest)

    def run(self) -> Any:
        module = self.trainer.lightning_module
        if self.process_group.size > 1:
            for buffer in module.buffers():  # as DDP would at the next step
                torch.distributed.broadcast(buffer, 0)
        with self._alone(), self._own_precision(), batch_hooks_of(self.provider, self.trainer):
            return super().run()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Let each process act as if there were no other.

        A user's module then sees every sample exactly once, however it sums or gathers. The shared module
        divides the batches and adds the results up itself.
        """
        strategy, module = self.trainer.strategy, self.trainer.lightning_module
        with ExitStack() as patches:
            if self.process_group.size > 1:
                replaced = {
                    "_model": module,
                    "reduce": _own_value,
                    "all_gather": _only_share,
                    "reduce_boolean_decision": self._decided_together,
                }
                for name, value in replaced.items():
                    patches.enter_context(_replaced(strategy, name, value))
                for metric in (metric for metric in module.modules() if isinstance(metric, Metric)):
                    patches.enter_context(_replaced(metric, "distributed_available_fn", bool))
            yield

    def _decided_together(self, decision: bool, all: bool = True) -> bool:
        """For callbacks such as ModelCheckpoint, whose processes must then all act alike."""
        votes = self.process_group.gather(bool(decision))
        return False not in votes if all else True in votes

    @contextmanager
    def _own_precision(self) -> Iterator[None]:
        """During training, only a precision that leaves the weights as they are can differ from training's."""
        plugin = self.trainer.precision_plugin
        with ExitStack() as patches:
            if self.precision in _SAME_WEIGHTS and plugin.precision in _SAME_WEIGHTS:
                own = _autocasting(self.precision, self.trainer)
                patches.enter_context(_replaced(plugin, "val_step_context", own.val_step_context))
            yield

    def teardown(self) -> None:
        super().teardown()
        for data in self.sets:
            data.close()


def batch_hooks_of(provider: Any, trainer: Trainer) -> AbstractContextManager[None]:
    """A split with a data module of its own gets that one's batch hooks; any other, those of training."""
    if not isinstance(provider, LightningDataModule):
        return nullcontext()
    return _replaced(trainer._data_connector._datahook_selector, "datamodule", provider)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _autocasting(precision: Any, trainer: Trainer) -> Precision:
    if precision == "32-true":
        return Precision()
    device = trainer.strategy.root_device.type
    return MixedPrecision(
        precision, device, torch.amp.GradScaler(device, enabled=False) if precision == "16-mixed" else None
    )


def _own_value(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _only_share(value: Any, *args: Any, **kwargs: Any) -> Any:
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.unsqueeze(0))
