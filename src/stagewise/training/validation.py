"""Finds out whether a split can be evaluated, builds its sets, and sets up validation during training."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import Split
from stagewise.data.loading.evaluation_data import EvaluationData
from stagewise.data.seeds import derive_seed
from stagewise.data.splits import LOADER_METHODS, worker_count
from stagewise.errors import StagewiseError
from stagewise.training.lightning.evaluation_loop import EvaluationSets
from stagewise.training.lightning.fit_loop import StageLoop
from stagewise.training.lightning.internals import overrides
from stagewise.training.lightning.stage_trainer import StageTrainer
from stagewise.training.model.train_module import train_module
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.providers import SplitProviders, source_of


def why_not_evaluable(module: LightningModule, provider: Any, settings: Settings, split: Split) -> str | None:
    """Return the reason why the split cannot be evaluated, or None."""
    step, loader = "test_step" if split == "test" else "validation_step", LOADER_METHODS[split]
    if not settings.has_split(split):
        return f"there is no {split} split"
    if not overrides(module, step):
        return f"{type(module).__name__} has no {step}"
    if isinstance(provider, LightningModule | LightningDataModule) and not overrides(provider, loader):
        return f"{type(provider).__name__} has no {loader}"
    return None


def empty_split_error(split: Split) -> StagewiseError:
    return StagewiseError(f"The {split} split is empty. If there is none, write data.splits.{split}: null.")


def build_evaluation_data(
    provider: Any,
    settings: Settings,
    split: Split,
    process_group: ProcessGroup,
    limit: int | None,
    *,
    whole_batches: bool = False,
) -> dict[str, EvaluationData]:
    """Return the split's sets by name, each cut off after `limit` batches.

    `whole_batches` is for a loss that compares samples, whose value depends on how many it gets.
    """
    section = settings.test if split == "test" else settings.validation
    loader = settings.loader
    training_size = loader.micro_batch_size or max(1, (settings.batch_size or 1) // settings.resources.world_size)
    if whole_batches:
        training_size = settings.batch_size or training_size
    with process_group.rank_zero_first():
        source = source_of(provider, settings, split)
        sets = {
            name: EvaluationData(
                part,
                section.batch_size or part.batch_size or training_size,
                derive_seed(settings.seed, split),
                workers=worker_count(settings, source),
                pin_memory=process_group.accelerator == "cuda",
                limit=limit,
                as_single_process=process_group.as_single_process,
            )
            for name, part in zip(source.names, source.parts, strict=True)
        }
        if any(data.numbers == [] for data in sets.values()):
            raise empty_split_error(split)
    return sets


def evaluation_sets(providers: SplitProviders, provider: Any, split: Split, limit: int | None) -> EvaluationSets:
    module, process_group = train_module(providers.module), providers.process_group

    def build() -> list[EvaluationData]:
        sets = build_evaluation_data(
            provider, providers.settings, split, process_group, limit, whole_batches=module.loss_gets_whole_batch
        )
        module.name_evaluation_sets(list(sets))
        return list(sets.values())

    return EvaluationSets(provider, build)


def steers_by_validation(trainer: StageTrainer) -> bool:
    """Whether a scheduler or callback changes training based on a validation metric."""
    watchers: list[Any] = [
        config
        for config in trainer.lr_scheduler_configs
        if config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
    ]
    watchers += [
        callback
        for callback in trainer.callbacks
        if getattr(callback, "monitor", None) and not isinstance(callback, Checkpoint)
    ]
    return train_module(trainer.lightning_module).depends_on_validation(watchers)


def set_up_validation(trainer: StageTrainer, loop: StageLoop, providers: SplitProviders) -> bool:
    """Prepare validation during training, if anything needs it. Returns whether there will be any."""
    settings, module = providers.settings, providers.module
    is_asked_for = settings.validation.during_training or settings.needs_score
    if not (is_asked_for or steers_by_validation(trainer)):
        return False
    provider = providers.provider_of("validation", trainer)
    if reason := why_not_evaluable(module, provider, settings, "validation"):
        if is_asked_for or not train_module(module).has_user_hooks:
            raise StagewiseError(f"This stage needs to validate during training, but {reason}.")
        return False  # the user's module must be monitoring a training metric
    sets = evaluation_sets(providers, provider, "validation", settings.validation.limit_batches)
    loop.validate_with(sets, providers.process_group, settings)
    return True
