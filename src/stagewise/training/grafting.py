"""Applies `init`: weights from earlier stages into a model or a part of it."""

import logging
from typing import Any

from torch import nn

from stagewise.checkpoints import sealed
from stagewise.checkpoints.matching import match, matching_keys, unmatched
from stagewise.checkpoints.weights import final_checkpoint, model_weights, under
from stagewise.errors import ConfigError, did_you_mean, some_of
from stagewise.plan.stages import Stage

log = logging.getLogger(__name__)


def apply_init(model: nn.Module, stage: Stage) -> None:
    for index, init in enumerate(stage.settings.init):
        source = model_weights(sealed.load(final_checkpoint(stage.sources[init.source])))
        model.load_state_dict(_chosen(model, source, stage, index), strict=False)


def _chosen(model: nn.Module, source: dict[str, Any], stage: Stage, index: int) -> dict[str, Any]:
    init, where = stage.settings.init[index], stage.where("init", index)
    prefix = f"{init.into}." if init.into else ""
    whole = model.state_dict(keep_vars=True)
    target = {prefix + key: value for key, value in under(whole, prefix).items()}
    if not target:
        hint = did_you_mean(init.into, dict(model.named_modules()))
        raise ConfigError(f'{stage.where("init", index, "into")} is "{init.into}", which holds no weights.{hint}')
    offered = {prefix + key: value for key, value in source.items()}
    ignored = set(matching_keys([*offered, *target], init.ignore))
    found = match({key: value for key, value in offered.items() if key not in ignored}, target)
    if found.other_shape:
        raise ConfigError(
            f"{where} has weights of another shape: {some_of(found.other_shape)}. List them under ignore."
        )
    if not found.loaded:
        raise ConfigError(f"{where} fills no weight: it holds {some_of(source, 3)}; the model, {some_of(target, 3)}.")
    excused = set(ignored)
    for number, pattern in enumerate(init.optional):
        if problem := unmatched(list(whole), pattern):
            raise ConfigError(f"{stage.where('init', index, 'optional', number)} {problem}")
        group = matching_keys(target, [pattern])
        if (absent := [key for key in group if key not in offered]) and len(absent) < len(group):
            raise ConfigError(f'{where} holds only a part of the optional "{pattern}"; it lacks {some_of(absent)}.')
        excused.update(group)
    if init.strict and (unfilled := [key for key in found.missing if key not in excused]):
        raise ConfigError(f"{where} does not fill {some_of(unfilled)}. List them under optional or ignore.")
    log.info("Loaded %d tensors from %s.", len(found.loaded), init.source)
    for keys, meaning in ((found.missing, "Not loaded"), (found.unexpected, "Not in the model")):
        if keys:
            log.info("%s: %s", meaning, ", ".join(keys))
    return {key: offered[key] for key in found.loaded}
