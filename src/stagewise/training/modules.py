"""Builds a stage's Lightning module: the user's own, or the shared one around the user's model."""

from collections.abc import Iterator

from lightning.pytorch import LightningModule
from torch import nn

from stagewise.config.objects import Problem, build
from stagewise.config.schema import Settings
from stagewise.data.seeds import reseed
from stagewise.errors import ConfigError
from stagewise.plan.fingerprints import schedule
from stagewise.plan.stages import Stage
from stagewise.training.shared import SharedModule


def build_module(stage: Stage) -> LightningModule:
    settings = stage.settings
    reseed(settings.seed)
    model = build(settings.model)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{stage.where('model')} builds a {type(model).__name__}, which is no torch.nn.Module.")
    for problem in section_problems(settings, type(model)):
        raise ConfigError(f"{stage.where(*problem.path)} {problem.predicate}")
    if isinstance(model, LightningModule):
        return model
    return SharedModule(
        settings.model, settings.loss, settings.metrics, settings.optimizer, schedule(settings), built=model
    )


def section_problems(settings: Settings, model_class: type) -> Iterator[Problem]:
    """Sections that this kind of model would ignore, or cannot do without."""
    name = model_class.__name__
    if issubclass(model_class, LightningModule):
        for section in ("loss", "metrics", "optimizer", "scheduler"):
            if getattr(settings, section):
                yield Problem(
                    (section,),
                    f"would have no effect: {name} is a LightningModule, which keeps its own steps and "
                    f"configure_optimizers. Pass the setting through its arguments, and write {section}: null.",
                )
        if settings.data is None and model_class.train_dataloader is LightningModule.train_dataloader:
            yield Problem((), f"has no data, and {name} has no train_dataloader. Add a data section.")
        return
    for section in ("data", "optimizer"):
        if getattr(settings, section) is None:
            yield Problem((), f"has no {section}, which {name} needs as a plain nn.Module. Add that section.")
    if "loss" in settings.metrics:
        yield Problem(("metrics", "loss"), "has the name of the loss itself, which is always reported. Rename it.")


def model_prefix(module: LightningModule) -> str:
    """What stands before the user's own keys in the module's state dict."""
    return "model." if isinstance(module, SharedModule) else ""


def user_model(module: LightningModule) -> nn.Module:
    return module.model if isinstance(module, SharedModule) else module
