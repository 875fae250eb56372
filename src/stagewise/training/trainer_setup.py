"""Builds the trainer for a stage's training, and calls its `fit`."""

import logging
from functools import partial

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import Strategy

from stagewise.config.schema.settings import Settings
from stagewise.data.position import BatchLayout
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import ConfigError, StagewiseError
from stagewise.patches import of_lightning
from stagewise.plan.stages import Stage
from stagewise.store.folders import StageFolder
from stagewise.training.control.cadence import StageSpan
from stagewise.training.lightning.fit_loop import StageLoop
from stagewise.training.lightning.internals import leave_unscaling_to_scaler
from stagewise.training.lightning.stage_trainer import StageTrainer, TrainerHooks, build_trainer
from stagewise.training.lightning.transfers import logging_numbers_without_waiting
from stagewise.training.model.memory import building_memory
from stagewise.training.model.train_module import train_module
from stagewise.training.notices import out_of_memory
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.providers import SplitProviders

log = logging.getLogger(__name__)

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def build_training_trainer(
    folder: StageFolder,
    settings: Settings,
    process_group: ProcessGroup,
    span: StageSpan,
    hooks: TrainerHooks,
    callbacks: list[Callback],
    logger: Logger,
    strategy: Strategy | str,
) -> StageTrainer:
    section = settings.trainer
    trainer = build_trainer(
        section,
        process_group,
        hooks,
        precision=section.precision,
        callbacks=callbacks,
        logger=logger,
        strategy=strategy,
        default_root_dir=folder.path,
        log_every_n_steps=section.log_every_steps,
        gradient_clip_val=section.gradient_clip_val,
        gradient_clip_algorithm=section.gradient_clip_algorithm if section.gradient_clip_val else None,
        max_steps=span.max_steps,
        max_epochs=span.max_epochs,
        detect_anomaly=section.detect_anomaly,
        profiler=_profiler(section.profiler, folder) if section.profiler else None,
    )
    of_lightning.wrap_configure_model(trainer.strategy, partial(building_memory, settings))
    if settings.validation.during_training:
        trainer.check_val_every_n_epoch = None  # tells callbacks to act after each validation
    return trainer


def _profiler(name: str, folder: StageFolder) -> Profiler:
    log.info("The profiler's report will be in %s.", folder.profile)
    profiler: Profiler = _PROFILERS[name](dirpath=folder.profile, filename=name)
    return profiler


def unscale_before_clipping(trainer: StageTrainer) -> None:
    if trainer.gradient_clip_val:
        for optimizer in trainer.optimizers:
            leave_unscaling_to_scaler(optimizer)


def fit(trainer: StageTrainer, loop: StageLoop, providers: SplitProviders) -> None:
    """Run Lightning's `fit` with the stage's loop."""
    settings = providers.settings
    module = train_module(providers.module).compiled() if settings.trainer.compile else providers.module
    loop.install()
    reseed(derive_seed(settings.seed, "setup"))
    providers.seed_next_setup(providers.datamodule)
    # TorchScript rewrites a graph after its first runs, so the steps after a resume would round differently.
    is_inexact_anyway = trainer.strategy.root_device.type == "cuda" and settings.trainer.deterministic is False
    try:
        with torch.jit.optimized_execution(is_inexact_anyway), logging_numbers_without_waiting():  # type: ignore[attr-defined]
            trainer.fit(module, datamodule=providers.datamodule)
    except torch.OutOfMemoryError as error:
        raise StagewiseError(out_of_memory(error, loop.layout)) from None


def refuse_manual_accumulation(stage: Stage, module: LightningModule, layout: BatchLayout) -> None:
    """Raise for accumulation with manual optimization, which Lightning does not support."""
    if not module.automatic_optimization and layout.accumulation > 1:
        raise ConfigError(
            f"{stage.where('loader', 'micro_batch_size')} asks for accumulation, but the module uses manual "
            "optimization, for which Lightning cannot accumulate. Remove micro_batch_size."
        )
