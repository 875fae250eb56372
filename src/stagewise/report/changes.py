"""How two stages' settings differ, in words."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import yaml

from stagewise.config.schema.settings import Settings
from stagewise.config.tree import TARGET
from stagewise.plan.fingerprints import training_parts
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import StageFolder
from stagewise.store.links import stage_link

_LENGTH = ("until_step", "steps", "epochs")
_NO_CHANGE = (*_LENGTH, "init", "zero", "continue", "require", "export", "handoff")
_MAX_TEXT = 60


def value_text(value: Any) -> str:
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        digits, _, exponent = f"{value:.5e}".partition("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    if isinstance(value, dict) and TARGET in value:
        return str(value[TARGET]).rpartition(".")[2]
    if isinstance(value, list):
        text = f"[{', '.join(map(value_text, value))}]"
    else:
        text = "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and isinstance(old[0], dict):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    before, now = {} if old is None else old, {} if new is None else new
    if isinstance(before, Mapping) and isinstance(now, Mapping) and before.get(TARGET) == now.get(TARGET):
        for key in {**before, **now}:
            yield from differences(before.get(key), now.get(key), f"{path}.{key}" if path else str(key))
    else:
        yield f"{path}: {value_text(old)} -> {value_text(new)}"


def own_changes(stage: Stage, before: Stage | None) -> list[str]:
    """What the stage does otherwise than the one before it."""
    settings = stage.settings
    found = [f"continues {settings.continues}"] * bool(settings.continues)
    found += [f"init: {init.source}" + f" into {init.into}" * bool(init.into) for init in settings.init]
    found += [f"zero: {', '.join(zero.keys)}" for zero in settings.zero]
    if before is None or stage.parent is None:
        return found
    old, new = ({k: v for k, v in side.plain().items() if k not in _NO_CHANGE} for side in (before.settings, settings))
    return [f"handoff: {settings.handoff}"] * (settings.handoff != "full") + list(differences(old, new)) + found


def why_it_trains_again(plan: Plan, stage: Stage) -> list[str]:
    """Against the result that the stage's link still points to; empty if there is none."""
    folder, link = StageFolder(stage.fingerprint), stage_link(plan, stage)
    if folder.outdated():
        return ["the weights that it was built on have changed"]
    if not link.is_symlink() or link.resolve().name == stage.fingerprint:
        return []
    linked, found = StageFolder(link.resolve().name), list[str]()
    with suppress(OSError, ValueError, yaml.YAMLError):
        stored = yaml.safe_load(linked.config.read_bytes())
        before = Settings.model_validate({key: value for key, value in stored.items() if key != "stage"})
        found += differences(_deciding(before), _deciding(stage.settings))
        if linked.record().built_on.keys() != set(stage.built_on):
            found.append("its parent changed")
        return found or ["a tracked file or a source of init has changed"]
    return []


def _deciding(settings: Settings) -> dict[str, Any]:
    parts, plain = training_parts(settings), settings.plain()
    if parts.pop("validation", None) or "selection" in parts:
        parts.update({key: plain.get(key) for key in ("validation", "metrics", "score")}, selection=None)
    return {**parts, **{key: plain.get(key) for key in (*_LENGTH, "init", "continue", "trainable", "frozen", "seed")}}
