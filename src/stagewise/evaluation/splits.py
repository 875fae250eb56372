"""Measures a stage's model.safetensors on a whole split."""

import json
import logging
import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint
from safetensors import SafetensorError
from safetensors.torch import load_file

from stagewise.checkpoints import sealed
from stagewise.checkpoints.envelopes import SECTION
from stagewise.checkpoints.matching import match
from stagewise.checkpoints.portable import decode
from stagewise.config.debugging import BATCHES
from stagewise.config.values import Split
from stagewise.data.fitting import blocks_of
from stagewise.data.seeds import derive, reseed
from stagewise.data.splits import build_holder
from stagewise.errors import StagewiseError, some_of
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.store.links import evaluation_file, link_outputs
from stagewise.training.curves import Curves
from stagewise.training.loggers import build_loggers, closing_loggers
from stagewise.training.modules import build_module
from stagewise.training.team import Team
from stagewise.training.trainers import build_callbacks, make_trainer
from stagewise.training.validating import EvaluationLoop, evaluation_sets, lacking

log = logging.getLogger(__name__)


def evaluate_stage(stage: Stage, split: Split) -> None:
    folder = StageFolder(stage.fingerprint)
    checkpoint = decode(sealed.load(folder.final_checkpoint() or folder.checkpoint))
    module = build_module(stage, blocks := blocks_of(stage))
    holder = module if stage.settings.data is None else build_holder(stage.settings, split, blocks=blocks)
    result: dict[str, Any] = {"step": checkpoint["global_step"], "metrics": {}}
    if reason := lacking(module, holder, stage.settings, split):
        result["skipped"] = reason
        log.warning("Nothing was measured on the %s split: %s.", split, reason)
    else:
        metrics = _measure(stage, split, module, holder, checkpoint)
        log.info("%s: %s", split, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        # JSON has no word for NaN or infinity.
        result["metrics"] = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    atomic.write_text(evaluation_file(stage, split), json.dumps(result, indent=2, ensure_ascii=False) + "\n")
    link_outputs(stage)


def _measure(
    stage: Stage, split: Split, module: LightningModule, holder: Any, checkpoint: dict[str, Any]
) -> dict[str, float]:
    settings = stage.settings
    section = settings.test if split == "test" else settings.validation
    team = Team.alone(settings)

    def restore() -> None:
        # Lightning's documentation builds the validation set in setup("fit"), and so does most code.
        if split == "validation" and isinstance(holder, LightningModule | LightningDataModule):
            reseed(derive(settings.seed, "setup"))
            holder.setup("fit")
        _load(module, stage, checkpoint)
        trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])  # for global_step and current_epoch

    trainer = make_trainer(
        stage,
        team,
        section.precision or settings.trainer.precision,
        restore,
        callbacks=[callback for callback in build_callbacks(stage) if not isinstance(callback, Checkpoint)],
        logger=False,
        inference_mode=section.inference_mode,
    )
    loggers = build_loggers(stage, evaluation=split)  # they write nothing unless the module uses them
    stand_in = Curves(StageFolder(stage.fingerprint), 0, [], None)
    trainer.module_logger = lambda: next(iter(loggers), stand_in)
    provide = partial(evaluation_sets, holder, settings, split, team, BATCHES if settings.debug else None)
    if isinstance(holder, LightningDataModule):
        trainer.datamodule, holder.trainer = holder, trainer  # type: ignore[attr-defined]
    reseed(derive(settings.seed, "setup"))
    with closing_loggers(loggers):
        if split == "test":
            loop = trainer.test_loop = EvaluationLoop(trainer.test_loop, team, holder, provide)
            results = trainer.test(module, verbose=False)
        else:
            loop = trainer.validate_loop = EvaluationLoop(trainer.validate_loop, team, holder, provide)
            results = trainer.validate(module, verbose=False)
    if not results or not all(data.sizes for data in loop.sets):
        raise StagewiseError(f"The {split} split is empty. If there is none, write data.splits.{split}: null.")
    return {name: value for result in results for name, value in result.items()}


def _load(module: LightningModule, stage: Stage, checkpoint: dict[str, Any]) -> None:
    """The model's tensors come from the exported file; the rest, such as a loss's own weights, from the checkpoint."""
    prefix, path = checkpoint[SECTION]["model_prefix"], StageFolder(stage.fingerprint).model
    state = checkpoint["state_dict"]
    dense = [key for key, value in state.items() if isinstance(value, torch.Tensor) and value.layout == torch.strided]
    for key in (key for key in dense if key.startswith(prefix) and not state[key].is_quantized):
        del state[key]
    try:
        state.update({prefix + key: tensor for key, tensor in load_file(path).items()})
    except SafetensorError as error:
        raise StagewiseError(f"{path} is damaged ({error}). Remove it, and it is converted again.") from None
    found = match(state, module.state_dict(keep_vars=True))
    if found.other_shape or (module.strict_loading and (found.missing or found.unexpected)):
        raise StagewiseError(
            f"{path} no longer fits the model's code: "
            f"{some_of([*found.other_shape, *found.missing, *found.unexpected])}. "
            "Undo the change to the code, or set a new `version` to train again."
        )
    module.load_state_dict(state, strict=False)
