"""Builds a stage's Lightning module: the user's own, or the shared one around the user's model."""

import inspect
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from stagewise.config.instantiate import SettingProblem, build, locate, takes, with_offered_arguments
from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET
from stagewise.data.seeds import reseed
from stagewise.data.tabular.blocks import Blocks
from stagewise.errors import ConfigError
from stagewise.plan.fingerprints import optimizer_specs, scheduler_spec
from stagewise.plan.stages import Stage
from stagewise.runtime import devices
from stagewise.training.lightning.pytorch_lightning_classes import adopt, adopted_class
from stagewise.training.model.freezing import noting_eval_calls
from stagewise.training.model.memory import building_memory
from stagewise.training.model.shared_module import SharedModule
from stagewise.training.model.whole_batch_module import WholeBatchModule

FROM_BLOCKS = ("in_features", "out_features", "categories")
_SHARED_ONLY = ("loss", "losses", "objective", "batch_transforms", "metrics", "optimizer", "optimizers", "scheduler")


def _model_spec(settings: Settings, blocks: Blocks | None) -> dict[str, Any]:
    """The model's section, with the sizes from the fitted blocks written into it."""
    spec: dict[str, Any] = with_offered_arguments(settings.model, blocks.sizes) if blocks else settings.model
    return spec


def objective_spec(settings: Settings) -> dict[str, Any] | None:
    """The objective's section. If it takes a tokenizer and has none, it gets that of `loader.collate`."""
    spec, collate = settings.objective, settings.loader.collate or {}
    if spec and "tokenizer" in collate and takes(locate(spec[TARGET]), "tokenizer"):
        return {"tokenizer": collate["tokenizer"], **spec}
    return spec


def build_module(stage: Stage, blocks: Blocks | None) -> LightningModule:
    """Build the model under the stage's seed, and wrap it unless it is a Lightning module."""
    settings = stage.settings
    reseed(settings.seed)
    devices.seed_on_first_use(settings.seed)
    spec = _model_spec(settings, blocks)
    with building_memory(settings), noting_eval_calls():
        model = build(spec)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{stage.where('model')} builds a {type(model).__name__}, not a torch.nn.Module.")
    if problem := next(section_problems(settings, type(model)), None):
        raise ConfigError(f"{stage.where(*problem.path)} {problem.predicate}")
    if is_lightning_module(type(model)):
        for part in model.modules():
            adopt(part)
        assert isinstance(model, LightningModule)
        return model
    loader = settings.loader
    module = (WholeBatchModule if (settings.loss or settings.losses) and not settings.objective else SharedModule)(
        spec,
        settings.loss,
        settings.metrics,
        settings.optimizer,
        scheduler_spec(settings.scheduler),
        losses={name: term.model_dump() for name, term in settings.losses.items()} or None,
        optimizers=optimizer_specs(settings) if settings.optimizers else None,
        batch_transforms=settings.batch_transforms or None,
        objective=objective_spec(settings),
        built=model,
        log_every_step=bool(settings.callbacks),
    )
    if isinstance(module, WholeBatchModule):
        processes = settings.resources.world_size
        per_process = (settings.batch_size or 0) // processes if processes > 1 else 0
        module.configure(settings.seed, loader.micro_batch_size or per_process)
    return module


def is_lightning_module(model_class: type) -> bool:
    """Whether the class is a LightningModule, under either of Lightning's import names."""
    return issubclass(adopted_class(model_class), LightningModule)


def section_problems(settings: Settings, model_class: type) -> Iterator[SettingProblem]:
    """Yield a problem for each section that this kind of model would ignore, or needs and lacks."""
    name = model_class.__name__
    if is_lightning_module(model_class):
        module_class: Any = adopted_class(model_class)
        for section in (key for key in _SHARED_ONLY if getattr(settings, key)):
            yield SettingProblem(
                (section,),
                f"would have no effect: {name} is a LightningModule, which keeps its own steps and "
                f"configure_optimizers. Pass the setting through its arguments, and write {section}: null.",
            )
        if "dataloader_iter" in inspect.signature(module_class.training_step).parameters:
            yield SettingProblem(
                ("model",),
                f"is {name}, whose training_step takes dataloader_iter. Stagewise must know each step's samples to "
                "resume exactly, so let it take a batch. For several at once, see stagewise.Combine.",
            )
        if settings.data is None and module_class.train_dataloader is LightningModule.train_dataloader:
            yield SettingProblem((), f"has no data, and {name} has no train_dataloader. Add a data section.")
        return
    for section, given in (("data", settings.data), ("optimizer", optimizer_specs(settings) or settings.steps == 0)):
        if not given:
            yield SettingProblem((), f"has no {section}, which {name} needs as a plain nn.Module. Add that section.")
    if "loss" in settings.metrics:
        yield SettingProblem(
            ("metrics", "loss"), "has the name of the loss itself, which is always reported. Rename it."
        )
