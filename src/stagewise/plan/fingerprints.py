"""Which settings decide a result, and the names that follow from them.

Fingerprints name users' folders, so they must never change between releases. Settings at their defaults are left out,
so that adding a new setting retrains nothing. tests/plan pins the values.
"""

import hashlib
import json
from typing import Any

from stagewise import secret_values
from stagewise.config.ramps import BATCH_SIZE, ramps_of
from stagewise.config.schema.settings import Settings
from stagewise.config.schema.value_types import Section, Split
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
    """Return a short hash of a plain value, independent of key order."""
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()[:16]


def _canonical(value: Any) -> Any:
    if isinstance(value, str) and "${secret:" in value:  # even the variable's name is left out
        return secret_values.REFERENCE.sub("${secret}", value)
    if isinstance(value, dict):
        return dict(sorted((json.dumps(key), _canonical(item)) for key, item in value.items()))
    return [_canonical(item) for item in value] if isinstance(value, list | tuple) else value


def _non_default(section: Section, *keys: str) -> dict[str, Any]:
    """The named keys that differ from their defaults."""
    return section.model_dump(include=set(keys), exclude_defaults=True)


def _without_empty(parts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in parts.items() if value not in (None, {}, [])}


def scheduler_spec(spec: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a scheduler's spec with defaults for `interval`, `frequency` and `monitor`."""
    if spec is None:
        return None
    monitor = spec.get("monitor")
    interval = spec.get("interval") or ("validation" if str(monitor).startswith("val_") else "step")
    return {**spec, "interval": interval, "frequency": spec.get("frequency") or 1, "monitor": monitor}


def optimizer_specs(settings: Settings) -> dict[str, dict[str, Any]]:
    """Return the configured optimizers sorted by name, each with its keys and its scheduler."""
    if settings.optimizer:
        return {"": {"keys": None, "optimizer": settings.optimizer, "scheduler": scheduler_spec(settings.scheduler)}}
    return {
        name: {"keys": scope.keys, "optimizer": scope.optimizer, "scheduler": scheduler_spec(scope.scheduler)}
        for name, scope in sorted(settings.optimizers.items())
    }


def _holdout(settings: Settings) -> list[dict[str, Any]]:
    chosen = _non_default(settings.holdout, "validation", "test", "seed")
    return [chosen] if chosen else []


def blocks_identity(settings: Settings, tracked: list[str]) -> str:
    """Return a digest of everything that determines how the data blocks are fitted."""
    return digest(
        [_non_default(settings, "blocks", "version"), settings.split("training"), _holdout(settings), tracked]
    )


def data_identity(settings: Settings) -> str:
    """Return a digest of the data order. A stage with its parent's digest continues at the parent's data position."""
    loader = _non_default(settings.loader, "rebuild_every_epochs", "stream_shards")
    provider = settings.split("training") or settings.model
    return digest([provider, settings.seed, loader, settings.loader.shuffle is not False, *_holdout(settings)])


def training_parts(settings: Settings) -> dict[str, Any]:
    """Return the settings that determine a stage's weights, except its length, parent and tracked files."""
    loader = _non_default(
        settings.loader, "batch_size", "whole_batch_loss", "collate", "rebuild_every_epochs", "stream_shards"
    )
    if settings.loader.shuffle is False:
        loader["shuffle"] = False
    trainer = _non_default(
        settings.trainer,
        "precision",
        "matmul_precision",
        "gradient_clip_val",
        "gradient_clip_algorithm",
    )
    if settings.trainer.deterministic:  # `false` gives the same on a CPU as leaving it out
        trainer["deterministic"] = True
    callbacks = [spec for spec in settings.callbacks if not _only_logs(spec[TARGET])]
    schedulers = [scope["scheduler"] for scope in optimizer_specs(settings).values() if scope["scheduler"]]
    watches_validation = any(
        str(spec.get("monitor")).startswith("val") or spec.get("interval") == "validation"
        for spec in (*schedulers, *callbacks)
    )
    return _without_empty(
        {
            **_non_default(settings, "seed", "version", "model", "loss", "optimizer", "handoff"),
            **_non_default(settings, "losses", "batch_transforms", "warmup_steps", "blocks", "zero", "debug"),
            **_non_default(settings, "select", "monitors", "stopping", "holdout", "modes", "adapter", "objective"),
            "data": settings.split("training"),
            "loader": loader,
            "scheduler": scheduler_spec(settings.scheduler),
            "optimizers": optimizer_specs(settings) if settings.optimizers else None,
            "ema": settings.ema and settings.ema.model_dump(),
            "selection": _selection(settings) if settings.selects else None,
            "callbacks": callbacks,
            # Wrapped so that an empty list, which differs from None, stays in the fingerprint.
            "trainable": None if settings.trainable is None else {"keys": sorted(set(settings.trainable))},
            "frozen": None if settings.frozen is None else {"keys": sorted(set(settings.frozen))},
            "trainer": trainer,
            "validation": validation_identity(settings) if watches_validation else None,
        }
    )


def ramps_until(settings: Settings, end: int | None) -> dict[str, Any]:
    """Return the part of a fingerprint for the ramps' values before step `end`, or for all of them.

    It is outside the lineage, as stages with different ramps may start alike. The batch size at `end` is included,
    because it decides whether the step before it ends an epoch.
    """
    values = {
        key: ramp.until(end if end is None else end + (key == BATCH_SIZE))
        for key, ramp in ramps_of(settings.ramps).items()
    }
    return {"ramps": values} if values else {}


def without_cap(settings: Settings) -> Settings | None:
    """Return the settings without the `max_steps` of an Extend monitor, or None if there is no such monitor."""
    monitors = [
        {**spec, "max_steps": None} if spec[TARGET] == "stagewise.Extend" else spec for spec in settings.monitors
    ]
    return settings.model_copy(update={"monitors": monitors}) if monitors != settings.monitors else None


def scored_metrics(settings: Settings) -> dict[str, Any]:
    """Return the metrics that can affect selection: those in the score, or all if there is a custom monitor."""
    if not all(monitor[TARGET].startswith("stagewise.") for monitor in settings.monitors):
        return settings.metrics
    scored = {name.removeprefix("val_").partition("/")[0] for name in settings.score}
    return {name: spec for name, spec in settings.metrics.items() if name in scored}


def _selection(settings: Settings) -> list[Any]:
    settings = settings.model_copy(update={"metrics": scored_metrics(settings)})
    return [settings.score_weights, validation_identity(settings)]


def validation_identity(settings: Settings) -> str:
    """Return a digest of what validation during training measures, and when."""
    cadence = _non_default(settings.validation, *settings.validation.DURING_TRAINING)
    return digest([cadence, evaluation_parts(settings, "validation")])


def evaluation_parts(settings: Settings, split: Split) -> dict[str, Any]:
    """Return the settings that determine an evaluation's result, apart from the weights."""
    section = settings.validation if split == "validation" else settings.test
    chosen = _non_default(section, "batch_size", "inference_mode")
    if section.precision not in (None, settings.trainer.precision):
        chosen["precision"] = section.precision
    return _without_empty({**chosen, "split": split, "data": settings.split(split), "metrics": settings.metrics})


def _only_logs(target: str) -> bool:
    return target.startswith(_LIGHTNING) and target.rpartition(".")[2] in _LOGGING_CALLBACKS
