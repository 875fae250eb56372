"""Applies `init` and `zero` at a stage's start."""

import dataclasses
import json
import logging
from collections.abc import Collection

import torch
from torch import nn

from stagewise.checkpoints import single_file
from stagewise.checkpoints.codec import decode
from stagewise.config.schema.settings import Init
from stagewise.errors import some_of
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import SourceFolder, StageFolder
from stagewise.training.model.ensemble import Ensemble
from stagewise.training.model.saved_attributes import restore_attributes
from stagewise.weights.formats.envelopes import ENTRY_KEY
from stagewise.weights.loading.loader import prepare_load
from stagewise.weights.loading.zeroing import parts_to_zero
from stagewise.weights.sources.stage_inputs import open_input

log = logging.getLogger(__name__)


def initialize_weights(
    model: nn.Module, stage: Stage, inherited: Collection[str], *, foreign: bool, writes: bool
) -> None:
    """`inherited` holds the keys that the stage before has filled; `foreign`, that `continue` is to fill them."""
    settings, loaded, reports = stage.settings, set(inherited), []
    entries = [(init, stage.where("init", index)) for index, init in enumerate(settings.init)]
    if foreign:
        entries.insert(0, (Init.model_validate(settings.continues), stage.where("continue")))
    for init, where in entries:
        checkpoint = open_input(stage, init.source)
        report, values = prepare_load(model, checkpoint, init, where)
        model.load_state_dict(values, strict=False)
        del values
        if isinstance(model, Ensemble) and init.source in stage.sources and init.into:  # a member is more than weights
            section = decode(single_file.load(checkpoint.path)[ENTRY_KEY])
            within = section["model_prefix"].rstrip(".")
            restore_attributes(model.get_submodule(init.into), section, torch.device("cpu"), within)
        loaded.update(report.loaded)
        for line in report.lines():
            log.info("%s", line)
        pin = SourceFolder(stage.files[init.source].identity).pin() if init.source in stage.files else {}
        reports.append(dataclasses.asdict(report) | {key: pin[key] for key in ("commit", "sha256") if key in pin})
    zeroed: list[str] = []
    for index, zero in enumerate(settings.zero):
        for key, parts in parts_to_zero(model, zero, loaded, stage.where("zero", index)).items():
            zeroed.append(key)
            torch._foreach_zero_(parts)
    if settings.zero:
        log.info("Set to zero: %s.", some_of(zeroed, 4) or "nothing, as all of it was loaded")
    if writes and (reports or settings.zero):
        text = json.dumps({"loads": reports, "zeroed": zeroed}, indent=2, ensure_ascii=False)
        atomic.write_text(StageFolder(stage.fingerprint).load_reports, text + "\n")


def reinitialize_lost_weights(model: nn.Module, stage: Stage, lost: Collection[str]) -> None:
    """For weights that a checkpoint of the first release left out, and that the constructor may not bring back."""
    settings = stage.settings
    can_open_sources = all(init.source in {*stage.files, *stage.sources} for init in settings.init)
    if lost and settings.init and can_open_sources and not stage.parent:
        initialize_weights(model, stage, (), foreign=False, writes=False)
    elif lost and (settings.init or stage.parent):
        log.warning(
            "The checkpoint leaves out %s, which are as built here. If `init` or an earlier stage had set them, "
            "this is not the trained model: train it again with --forcerun train_%s.",
            *(some_of(lost, 4), stage.name),
        )
