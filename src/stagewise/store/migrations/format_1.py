"""Converts what format 1 stored into the current format."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.plan.fingerprints import digest
from stagewise.plan.rollbacks import RECOVERY, recovers_differently
from stagewise.provenance.made_from import Code, MadeFrom, SourceFile, Span
from stagewise.provenance.sources import script_name
from stagewise.store import atomic

_RECORDED_BY_MISTAKE = "stagewise/forking/server.py"  # under an editable install
_MAX_MOVES = 1000
# The default for each field that an old checkpoint may lack. None means unknown.
_ADDED_TO_ENTRY: dict[str, Any] = {
    **dict.fromkeys(["counted_config", "hash_seed", "gradient_sum", "limits", "division", "left_out", "evidence"]),
    **dict.fromkeys(["table", "has_datamodule", "has_batch_hooks", "tokens", "own_tokens"]),
    **{name: {} for name in ("skipped", "losses", "pretrained", "adapters", "start_attributes", "held")},
    **{name: [] for name in ("curves", "rollbacks", "unsaved_attributes")},
    "depends_on_validation": False,
    "whole_batch_loss": False,
    "only_schedule_read_length": False,
}
_ADDED_TO_PROCESS: dict[str, Any] = {"logged": {}, "data": None, "iterators": {}}


def current_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the contents of stage.json. Format 1 has digests of source files, but no source and nothing on data."""
    if stored["format"] > 1:
        return stored
    modules = {
        script_name(path): SourceFile(path=path, sha256=sha256, by_path=True)
        for path, sha256 in stored.pop("modules", {}).items()
        if not path.endswith(_RECORDED_BY_MISTAKE)
    }
    span = Span(code=Code(modules=modules), packages=stored.pop("packages", {}), commit=stored.pop("commit", None))
    made_from = MadeFrom(
        conditions=stored.pop("relied_on", {}),
        results=stored.pop("built_on", {}),
        spans=[span] if span.packages or modules else [],
        seconds=(stored.get("task") or {}).get("seconds", 0),
    )
    return {**stored, "format": 2, "made_from": made_from}


def roots_of(code: Code) -> list[str]:
    """Return a job's entry points. If none are recorded, every definition of its modules is one."""
    return list(code.roots) or [f"{name}:*" for name in code.modules]


def may_lack_times(made_from: MadeFrom) -> bool:
    return not any(span.hardware for span in made_from.spans)


def upgrade_checkpoint(checkpoint: Any) -> None:
    """Add the missing fields to a stage's checkpoint. External checkpoints are left unchanged."""
    entry = checkpoint.get("stagewise") if isinstance(checkpoint, dict) else None
    if not (isinstance(entry, dict) and isinstance(entry.get("processes"), list)):
        return
    if files := "pretrained" not in entry and entry.get("hugging_face"):  # that field described the whole model
        has_adapter = any(".base_layer." in key for key in checkpoint["state_dict"])
        entry["pretrained"] = {"": {"files": files, "model_class": None, "origin": "", "has_adapter": has_adapter}}
    if not entry.get("gradient_sum") and entry.get("conditions", {}).get("processes", 1) > 1:
        entry["gradient_sum"] = "fastest"  # DDP's sum; a single process had no setting
    trainer = entry.get("config", {}).get("trainer", {})
    if entry.get("format") == 1 and trainer.get("deterministic") is False:  # format 1 stored its default as False
        trainer["deterministic"] = None
    for place in filter(None, (entry.get("place"), entry.get("start_place"))):
        place.setdefault("samples", place["step"] * entry["batch_size"])
        place.setdefault("left", 0)
    for fields, added in ((entry, _ADDED_TO_ENTRY), *((one, _ADDED_TO_PROCESS) for one in entry["processes"])):
        fields.update({name: copy.copy(value) for name, value in added.items() if name not in fields})


def lost_weights(names: Iterable[str], checkpoint: Mapping[str, Any]) -> list[str]:
    """Return the parameters that the first release left out of a checkpoint. Call this before `on_load_checkpoint`."""
    is_recorded = checkpoint["stagewise"]["left_out"] is not None
    return [] if is_recorded else [name for name in names if name not in checkpoint["state_dict"]]


def results_read_by(output: Path) -> dict[str, str]:
    """Return the digests of the other results that an evaluation has read."""
    with suppress(OSError, ValueError):
        return dict(json.loads(output.with_name(f".{output.name}.basis").read_bytes()))
    return {}


def packed_metrics(folder: Path) -> bytes | None:
    """The compressed metrics.csv that was kept beside a result which is a best checkpoint."""
    with suppress(FileNotFoundError):
        return (folder / ".metrics.csv.z").read_bytes()
    return None


def claims_folder(store: Path) -> Path:
    """Return the folder that keeps the conditions of removed results."""
    return store / "claims"


def former_folders(
    claims: Path, fingerprint: str, conditions: Mapping[str, str], recorded_in: Callable[[str], Mapping[str, str]]
) -> list[str]:
    """Return the folders where format 1 put a result if one with different conditions had taken its fingerprint.

    It named the next folder by the conditions that differed. `claims` keeps the conditions of removed results.
    """
    found = []
    for _ in range(_MAX_MOVES):
        file = claims / fingerprint
        recorded = json.loads(file.read_bytes()) if file.exists() else recorded_in(fingerprint)
        differing = {
            name: conditions[name]
            for name, value in recorded.items()
            if name != RECOVERY and conditions.get(name, value) != value
        }
        if recovers_differently(recorded, conditions):
            differing[RECOVERY] = "other" if RECOVERY in conditions else "none"
        if not differing:
            break
        fingerprint = digest([fingerprint, differing])
        found.append(fingerprint)
    return found + _beside_in_one_plan(fingerprint, conditions)


def _beside_in_one_plan(fingerprint: str, conditions: Mapping[str, str]) -> list[str]:
    """Return the folder for a variant that differed only in `recovery`. Format 1 never let such variants share one."""
    return [digest([fingerprint, {RECOVERY: conditions.get(RECOVERY, "none")}])]


def save_claim(folder: Path) -> None:
    """Save a folder's conditions as a claim before it is removed, since the first release wrote no claims."""
    claims = claims_folder(folder.parent)
    with suppress(OSError, ValueError):
        relied_on = json.loads((folder / "stage.json").read_bytes()).get("relied_on")
        if relied_on and not (claims / folder.name).exists():
            atomic.write_text(claims / folder.name, json.dumps(relied_on))
