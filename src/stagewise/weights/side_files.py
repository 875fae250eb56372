"""Restores the small files beside a stage's checkpoint. They are no rule's output, so Snakemake would not."""

import json
import logging
import zlib
from typing import Any

from stagewise.checkpoints import checksums
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder, Store
from stagewise.store.metrics_table import stored_table
from stagewise.store.migrations import format_1
from stagewise.store.migrations.corrected_faults import is_faulty_conversion
from stagewise.tensor_files.stored_tensors import StoredTensor
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint
from stagewise.weights.formats.weight_entries import raw_entry

log = logging.getLogger(__name__)


def _conversion_settings(stage: Stage) -> dict[str, str | None]:
    return stage.settings.export.model_dump(include={"submodule", "tokenizer"})


def stamp_conversion(folder: StageFolder, stage: Stage) -> None:
    """Record the files that the rule `convert` wrote besides its declared output."""
    files = sorted(file for made in (folder.hugging_face, folder.adapter) for file in made.glob("*"))
    if files or folder.record().hugging_face:
        names = [file.relative_to(folder.path).as_posix() for file in files]
        may_publish = bool(stage.settings.export.publish) or folder.hugging_face.exists()
        stamp = {"export": _conversion_settings(stage), "files": names, "checked": True, "may_publish": may_publish}
        atomic.write_text(folder.conversion_stamp, json.dumps(stamp))


def _may_be_wrong(folder: StageFolder, stage: Stage, stamp: dict[str, Any]) -> bool:
    """Whether the conversion lacks a check that the config now needs, or shows signs of a since-fixed fault."""
    if stage.settings.export.publish and folder.record().hugging_face and not stamp.get("may_publish"):
        return True
    return not stamp.get("checked") and is_faulty_conversion(folder)


def _is_conversion_current(folder: StageFolder, stage: Stage) -> bool:
    stamp = json.loads(folder.conversion_stamp.read_bytes()) if folder.conversion_stamp.exists() else {}
    if _may_be_wrong(folder, stage, stamp):
        return False
    if stamp:
        is_whole = all((folder.path / name).exists() for name in stamp["files"])
        return is_whole and stamp["export"] == _conversion_settings(stage)
    is_whole = all((folder.hugging_face / name).exists() for name in ("config.json", folder.model.name))
    return (is_whole or not folder.record().hugging_face) and not stage.settings.export.tokenizer


def restore_side_files(store: Store, plan: Plan) -> None:
    """Restore finished stages' missing files from their checkpoints, or make the rule `convert` run again."""
    # If variants share a stage, the first variant's settings are used.
    for stage in {stage.fingerprint: stage for stage in reversed(plan.trained)}.values():
        folder = store.folder(stage.fingerprint)
        result = folder.final_checkpoint()
        if result and checksums.has_checksum(result):
            _restore(folder, stage)
        elif result:
            log.warning("%s is cut off or was replaced. Restore it, or use --forcerun train_%s.", result, stage.name)


def _restore(folder: StageFolder, stage: Stage) -> None:
    if not folder.config.exists():
        folder.write_config(stage)
    lacks_blocks = stage.blocks and not folder.has_intact_blocks()
    if folder.model.exists() and not _is_conversion_current(folder, stage):
        folder.model.unlink()
    if folder.metrics.exists() and not lacks_blocks:
        return
    checkpoint = open_checkpoint(checksums.verified_result(folder))
    if not folder.metrics.exists():
        table = stored_table(folder.metrics) or zlib.decompress(_packed_metrics(folder, checkpoint))
        atomic.write_text(folder.metrics, table.decode())
    if lacks_blocks:
        atomic.write_text(folder.blocks, raw_entry(checkpoint)["blocks"])


def _packed_metrics(folder: StageFolder, checkpoint: CheckpointFile) -> bytes:
    """Return the newest compressed copy of metrics.csv."""
    if packed := format_1.packed_metrics(folder.path):
        return packed
    table: StoredTensor = raw_entry(checkpoint)["curves"][-1]
    assert table.blob is not None
    with table.blob.opened(table.offset) as file:
        return file.read(table.size)
