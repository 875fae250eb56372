"""Detects the stored stages that got less from their parent than a hand-off now gives."""

import json
from collections.abc import Iterator
from typing import Any

from stagewise.config.schema.settings import Settings
from stagewise.config.untracked import with_untracked_values
from stagewise.plan.fingerprints import data_identity
from stagewise.plan.mixture_members import members_in
from stagewise.store.folders import StageFolder
from stagewise.store.migrations.stored_checkpoints import newest_checkpoint


def faults_of_handoff(folder: StageFolder) -> list[str]:
    """Describe each fault, to follow the words "an earlier release"."""
    parent = folder.store.folder(next(iter(folder.made_from.results)))  # or a source of `init`, if it has no parent
    settings, before = folder.read_config(), parent.read_config()
    if not (settings and before) or settings.continues or settings.average:
        return []
    faults = list(_faults(folder, settings, parent, before))
    checkpoint = newest_checkpoint(folder) if faults else {}
    return faults if checkpoint and checkpoint["stagewise"]["start"] > 0 else []


def _faults(folder: StageFolder, settings: Settings, parent: StageFolder, before: Settings) -> Iterator[str]:
    if settings.adapter and not before.adapter and settings.handoff != "none" and before.ema and before.ema.use:
        yield "trained its adapter on other weights than the moving average that its parent exports"
    if settings.handoff == "full" and _has_restarted_members(settings, before):
        yield "started the members of its Mix from their beginning, so it repeated its parent's samples"
    if settings.handoff != "full" or settings.adapter != before.adapter:
        return
    if (settings.init or settings.zero) and settings.ema and before.ema and _left_averages_untouched(folder, parent):
        yield "restarted the moving average of weights that `init` and `zero` did not set"
    has_same_scope = (settings.trainable, settings.frozen) == (before.trainable, before.frozen)
    if has_same_scope and _has_state_of_unfrozen(newest_checkpoint(parent, only_with=b".requires_grad")):
        yield "dropped the optimizer state of the layers that a hook had unfrozen"


def _has_restarted_members(settings: Settings, before: Settings) -> bool:
    settings, before = (with_untracked_values(one, {}) for one in (settings, before))
    now, then = members_in(settings), members_in(before)
    if not (now and then and now["is_mix"]) or data_identity(settings) == data_identity(before):
        return False
    is_read_alike = before.loader.shuffle is not False and settings.loader.shuffle is not False
    is_read_alike &= before.loader.stream_shards == settings.loader.stream_shards
    weighted = [
        {one for one, weight in zip(members["identities"], members["weights"], strict=False) if weight}
        for members in (now, then)
    ]
    return is_read_alike and 0 not in (settings.steps, before.steps) and bool(weighted[0] & weighted[1])


def _left_averages_untouched(folder: StageFolder, parent: StageFolder) -> bool:
    if not folder.load_reports.exists():
        return False
    report = json.loads(folder.load_reports.read_bytes())
    initialized = {*report["zeroed"], *(key for load in report["loads"] for key in load["loaded"])}
    return not initialized.issuperset(newest_checkpoint(parent).get("ema_state_dict", ()))


def _has_state_of_unfrozen(checkpoint: dict[str, Any]) -> bool:
    if not checkpoint:
        return False
    entry = checkpoint["stagewise"]
    unfrozen = {
        f"{path}.{name.removesuffix('.requires_grad')}".lstrip(".")
        for attributes in (entry["start_attributes"], entry["processes"][0]["attributes"])
        for path, changed in attributes.items()
        for name, attribute in changed.items()
        if name.endswith(".requires_grad") and attribute["value"] is True
    }
    return any(
        name in unfrozen and any(value is not None for value in saved["state"].get(number, {}).values())
        for groups, saved in zip(entry["parameter_names"], checkpoint["optimizer_states"], strict=False)
        for names, group in zip(groups, saved.get("param_groups", ()), strict=False)
        for name, number in zip(names, group["params"], strict=False)
    )
