"""How two stages' settings differ, in words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stagewise import secret_values
from stagewise.config.schema.settings import Length, Settings
from stagewise.config.tree import TARGET
from stagewise.config.untracked import with_untracked_values
from stagewise.plan.fingerprints import training_parts
from stagewise.plan.results import key_of
from stagewise.plan.rollbacks import recovers_differently
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import Store
from stagewise.store.links import stage_link
from stagewise.store.migrations.stored_secrets import with_references
from stagewise.store.source_archives import sources_for
from stagewise.store.validity import CurrentInputs, StoredVersion

_LENGTH = tuple(Length.model_fields)
_NO_CHANGE = (*_LENGTH, "init", "zero", "skip", "continue", "require", "export", "handoff", "average", "evaluations")
_MAX_TEXT = 60


def value_text(value: Any) -> str:
    """A setting's value in short, such as 3e-4 or AdamW."""
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        digits, _, exponent = f"{value:.5e}".partition("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    if isinstance(value, dict) and TARGET in value:
        return str(value[TARGET]).rpartition(".")[2]
    if value is None:
        return "none"
    if isinstance(value, list):
        text = f"[{', '.join(map(value_text, value))}]"
    else:
        text = secret_values.hide(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """A line such as `optimizer.lr: 1e-3 -> 3e-4` for each value that differs."""
    if old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and isinstance(old[0], dict):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    before = {} if old is None else old
    now = {} if new is None else new
    if isinstance(before, Mapping) and isinstance(now, Mapping) and before.get(TARGET) == now.get(TARGET):
        for key in {**before, **now}:
            yield from differences(before.get(key), now.get(key), f"{path}.{key}" if path else str(key))
    else:
        yield f"{path}: {value_text(old)} -> {value_text(new)}"


def changes_from_parent(stage: Stage, plan: Plan) -> list[str]:
    """Describe how the stage differs from its parent."""
    settings, found = stage.settings, []
    if stage.parent_name:
        parent = plan.stage(key_of(stage.values, stage.parent_name))
        if settings.handoff != "full" and not settings.average:
            found.append(f"handoff: {settings.handoff}")
        found += differences(_inherited(parent), _inherited(stage))
    if settings.average:
        found.append(f"average of {', '.join(settings.average)}")
    if settings.continues:
        found.append(f"continues {settings.continues}")
    for init in settings.init:
        found.append(f"init: {init.source} into {init.into}" if init.into else f"init: {init.source}")
    found += [f"skip: {skip.steps} step(s) at {skip.at}" for skip in settings.skip]
    return found + [f"zero: {', '.join(zero.keys)}" for zero in settings.zero]


def _inherited(stage: Stage) -> dict[str, Any]:
    """Return the settings that a stage inherits from its parent."""
    return {key: value for key, value in stage.fingerprinted.plain().items() if key not in _NO_CHANGE}


def why_it_trains_again(store: Store, plan: Plan, stage: Stage) -> list[str]:
    """How the stage differs from the result that its link still points to; empty if there is none."""
    if store.folder(stage.fingerprint).is_built_on_replaced():
        return ["the weights that it was built on have changed"]
    link = stage_link(store, plan, stage)
    if not link.is_symlink() or link.resolve().name == stage.fingerprint:
        return []
    linked = store.folder(link.resolve().name)
    stored_settings = linked.read_fingerprinted()
    if stored_settings is None:
        return []
    stored_settings = with_references(stored_settings, stage.fingerprinted.plain())
    before = Settings.model_validate({**stored_settings, "untracked": stage.settings.untracked})
    found = list(differences(_training_settings(before), _training_settings(stage.fingerprinted)))
    if recovers_differently(linked.made_from.conditions, stage.conditions):
        found += differences(stored_settings.get("recovery"), stage.fingerprinted.plain().get("recovery"), "recovery")
    built_on = linked.made_from.results.keys()
    if built_on != set(stage.built_on):
        same_start = built_on >= set(stage.starts_from)
        found.append(
            "a result that it uses has changed" if "training" in stage.uses and same_start else "its parent changed"
        )
    found = found or CurrentInputs(store, sources_for(store, plan.name)).own_edits(
        StoredVersion.in_folder(linked), stage.comparison
    )
    return found or ["a tracked file or a source of init has changed"]


def _training_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that determine a stage's weights, under their config keys."""
    settings = with_untracked_values(settings, {})
    parts, plain = training_parts(settings), settings.plain()
    if parts.pop("validation", None) or "selection" in parts:
        parts.update({key: plain.get(key) for key in ("validation", "metrics", "score")}, selection=None)
    return {
        **parts,
        **{
            key: plain.get(key)
            for key in (*_LENGTH, "ramps", "skip", "average", "init", "continue", "trainable", "frozen", "seed")
        },
    }
