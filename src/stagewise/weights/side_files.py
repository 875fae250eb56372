"""The small files beside a stage's checkpoint. No rule has them as its output, so a run puts lost ones back."""

import json
import zlib
from contextlib import suppress

import yaml

from stagewise.checkpoints import checksums
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import StageFolder
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint
from stagewise.weights.formats.envelopes import raw_entry
from stagewise.weights.formats.stored_tensors import StoredTensor

_HUGGING_FACE = ("config.json", "generation_config.json")


def write_config(stage: Stage) -> None:
    settings = {"stage": stage.name, **stage.settings.plain()}
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    atomic.write_text(StageFolder(stage.fingerprint).config, text)


def hugging_face_files(checkpoint: CheckpointFile, dtype: str | None) -> dict[str, str]:
    """What `from_pretrained` needs beside the weights."""
    saved = raw_entry(checkpoint).get("hugging_face") or {}
    files = {name: saved[name] for name in _HUGGING_FACE if isinstance(saved.get(name), str)}
    if files and dtype:
        files["config.json"] = json.dumps({**json.loads(files["config.json"]), "dtype": dtype}, indent=2)
    return files


def write_hugging_face(folder: StageFolder, checkpoint: CheckpointFile) -> bool:
    """Beside a converted model. False if it is none of Hugging Face's."""
    files = hugging_face_files(checkpoint, None)
    for name, text in files.items():
        atomic.write_text(folder.hugging_face / name, text)
    if files:
        atomic.hard_link(folder.model, folder.hugging_face / folder.model.name)
    return bool(files)


def restore(stage: Stage) -> None:
    """For a finished stage."""
    folder = StageFolder(stage.fingerprint)
    if not folder.config.exists():
        write_config(stage)
    lacks_blocks = stage.blocks and not folder.blocks.exists()
    has_hugging_face = all((folder.hugging_face / name).exists() for name in (_HUGGING_FACE[0], folder.model.name))
    lacks_hugging_face = not has_hugging_face and folder.record().hugging_face and folder.model.exists()
    if folder.metrics.exists() and not (lacks_blocks or lacks_hugging_face):
        return
    checkpoint = open_checkpoint(checksums.final_checkpoint(stage.fingerprint))
    if not folder.metrics.exists():
        atomic.write_text(folder.metrics, zlib.decompress(_packed_metrics(folder, checkpoint)).decode())
    if lacks_blocks:
        atomic.write_text(folder.blocks, raw_entry(checkpoint)["blocks"])
    if lacks_hugging_face:
        write_hugging_face(folder, checkpoint)


def _packed_metrics(folder: StageFolder, checkpoint: CheckpointFile) -> bytes:
    with suppress(FileNotFoundError):
        return folder.metrics_copy.read_bytes()
    table: StoredTensor = raw_entry(checkpoint)["curves"][-1]
    assert table.blob is not None
    with table.blob.opened(table.offset) as file:
        return file.read(table.size)
