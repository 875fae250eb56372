"""Which settings decide a result, and the names that follow from them.

Fingerprints name users' folders, so they must never change between releases. A setting at its default is
left out, which lets a new setting arrive without retraining anything. tests/plan pins the values.
"""

import hashlib
import json
from typing import Any

from stagewise.config.schema import Section, Settings, Split
from stagewise.config.tree import TARGET

_LIGHTNING = ("lightning.", "pytorch_lightning.")
_LOGGING_CALLBACKS = {
    "DeviceStatsMonitor",
    "LearningRateMonitor",
    "ModelSummary",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "ThroughputMonitor",
}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()[:16]


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(sorted((json.dumps(key), _canonical(item)) for key, item in value.items()))
    return [_canonical(item) for item in value] if isinstance(value, list | tuple) else value


def _chosen(section: Section, *keys: str) -> dict[str, Any]:
    """The named keys that differ from their defaults."""
    return section.model_dump(include=set(keys), exclude_defaults=True)


def _set(parts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in parts.items() if value not in (None, {}, [])}


def schedule(settings: Settings) -> dict[str, Any] | None:
    """The scheduler's spec, with Stagewise's own keys spelled out."""
    spec = settings.scheduler
    if spec is None:
        return None
    monitor = spec.get("monitor")
    interval = spec.get("interval") or ("validation" if str(monitor).startswith("val_") else "step")
    return {**spec, "interval": interval, "frequency": spec.get("frequency") or 1, "monitor": monitor}


def data_identity(settings: Settings) -> str:
    """While this stays the same, a stage continues at its parent's place in the data."""
    loader = _chosen(settings.loader, "rebuild_every_epochs")
    holder = settings.split("training") or settings.model
    return digest([holder, settings.seed, loader, settings.loader.shuffle is not False])


def training_parts(settings: Settings) -> dict[str, Any]:
    """All that decides a stage's weights, apart from its length, its parent and the files it tracks."""
    loader = _chosen(settings.loader, "batch_size", "collate", "rebuild_every_epochs")
    if settings.loader.shuffle is False:
        loader["shuffle"] = False
    trainer = _chosen(
        settings.trainer,
        "precision",
        "matmul_precision",
        "gradient_clip_val",
        "gradient_clip_algorithm",
        "deterministic",
    )
    callbacks = [spec for spec in settings.callbacks if not _only_logs(spec[TARGET])]
    monitors = [spec.get("monitor") for spec in (settings.scheduler or {}, *callbacks)]
    scheduler = schedule(settings)
    watches_validation = any(str(name).startswith("val") for name in monitors) or (
        scheduler is not None and scheduler["interval"] == "validation"
    )
    return _set(
        {
            **_chosen(settings, "seed", "version", "model", "loss", "optimizer", "handoff"),
            "data": settings.split("training"),
            "loader": loader,
            "scheduler": scheduler,
            "callbacks": callbacks,
            # An empty list freezes everything, so it has to count.
            "trainable": None if settings.trainable is None else {"keys": sorted(set(settings.trainable))},
            "frozen": None if settings.frozen is None else {"keys": sorted(set(settings.frozen))},
            "trainer": trainer,
            "validation": validation_identity(settings) if watches_validation else None,
        }
    )


def validation_identity(settings: Settings) -> str:
    """What validation during training measures, and when."""
    cadence = _chosen(settings.validation, *settings.validation.DURING_TRAINING)
    return digest([cadence, evaluation_parts(settings, "validation")])


def evaluation_parts(settings: Settings, split: Split) -> dict[str, Any]:
    section = settings.validation if split == "validation" else settings.test
    chosen = _chosen(section, "batch_size", "inference_mode")
    if section.precision not in (None, settings.trainer.precision):
        chosen["precision"] = section.precision
    return _set({**chosen, "split": split, "data": settings.split(split), "metrics": settings.metrics})


def _only_logs(target: str) -> bool:
    return target.startswith(_LIGHTNING) and target.rpartition(".")[2] in _LOGGING_CALLBACKS
