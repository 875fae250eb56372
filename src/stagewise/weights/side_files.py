"""The small files beside a stage's checkpoint. No rule has them as its output, so a run puts lost ones back."""

import json
import logging
import zlib
from contextlib import suppress

from stagewise.checkpoints import checksums
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder, Store
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint
from stagewise.weights.formats.envelopes import raw_entry
from stagewise.weights.formats.stored_tensors import StoredTensor

log = logging.getLogger(__name__)

_HUGGING_FACE = ("config.json", "generation_config.json")


def hugging_face_files(checkpoint: CheckpointFile, dtype: str | None) -> dict[str, str]:
    """What `from_pretrained` needs beside the weights."""
    saved = raw_entry(checkpoint).get("hugging_face") or {}
    files = {name: saved[name] for name in _HUGGING_FACE if isinstance(saved.get(name), str)}
    if files and dtype:
        files["config.json"] = json.dumps({**json.loads(files["config.json"]), "dtype": dtype}, indent=2)
    return files


def write_hugging_face(folder: StageFolder, checkpoint: CheckpointFile) -> bool:
    """Write huggingface/ beside a converted model. False if the model is none of Hugging Face's."""
    files = hugging_face_files(checkpoint, None)
    for name, text in files.items():
        atomic.write_text(folder.hugging_face / name, text)
    if files:
        atomic.hard_link(folder.model, folder.hugging_face / folder.model.name)
    return bool(files)


def restore_side_files(store: Store, plan: Plan) -> None:
    """Write what the plan's finished stages lack again, from their checkpoints."""
    for stage in plan.trained:
        folder = store.folder(stage.fingerprint)
        result = folder.final_checkpoint()
        if result and checksums.is_sealed(result):
            _restore(folder, stage)
        elif result:
            log.warning("%s is cut off or was replaced. Restore it, or use --forcerun train_%s.", result, stage.name)


def _restore(folder: StageFolder, stage: Stage) -> None:
    if not folder.config.exists():
        folder.write_config(stage)
    lacks_blocks = stage.blocks and not folder.blocks.exists()
    has_hugging_face = all((folder.hugging_face / name).exists() for name in ("config.json", folder.model.name))
    lacks_hugging_face = not has_hugging_face and folder.record().hugging_face and folder.model.exists()
    if folder.metrics.exists() and not (lacks_blocks or lacks_hugging_face):
        return
    checkpoint = open_checkpoint(checksums.verified_result(folder))
    if not folder.metrics.exists():
        atomic.write_text(folder.metrics, zlib.decompress(_packed_metrics(folder, checkpoint)).decode())
    if lacks_blocks:
        atomic.write_text(folder.blocks, raw_entry(checkpoint)["blocks"])
    if lacks_hugging_face:
        write_hugging_face(folder, checkpoint)


def _packed_metrics(folder: StageFolder, checkpoint: CheckpointFile) -> bytes:
    """The newest compressed copy of metrics.csv."""
    with suppress(FileNotFoundError):
        return folder.metrics_copy.read_bytes()
    table: StoredTensor = raw_entry(checkpoint)["curves"][-1]
    assert table.blob is not None
    with table.blob.opened(table.offset) as file:
        return file.read(table.size)
