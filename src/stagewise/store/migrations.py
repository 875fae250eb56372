"""Reads what format 1 stored, and gives it in today's form."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagewise.plan.fingerprints import digest
from stagewise.plan.rollbacks import RECOVERY, recovers_otherwise
from stagewise.provenance.made_from import Code, MadeFrom, SourceFile, Span
from stagewise.provenance.sources import script_name
from stagewise.store import atomic

_RECORDED_BY_MISTAKE = "stagewise/forking/server.py"  # under an editable install
_MAX_MOVES = 1000


def current_record(stored: dict[str, Any]) -> dict[str, Any]:
    """For stage.json. Format 1 has a digest of each source file, but neither the source nor a word about data."""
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


def current_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 wrote `deterministic: false` also where the config had left that out."""
    if stored.get("trainer", {}).get("deterministic") is not False:
        return stored
    return {**stored, "trainer": {**stored["trainer"], "deterministic": None}}


def results_read_by(output: Path) -> dict[str, str]:
    """For an evaluation, the digests of the other results that it has read."""
    with suppress(OSError, ValueError):
        return dict(json.loads(output.with_name(f".{output.name}.basis").read_bytes()))
    return {}


def has_revision_mark(output: Path) -> bool:
    """The first release wrote none beside its evaluations."""
    return output.with_name(f".{output.name}.revision").exists()


def former_folders(
    claims: Path, fingerprint: str, conditions: Mapping[str, str], recorded_in: Callable[[str], Mapping[str, str]]
) -> list[str]:
    """Where format 1 put a result whose fingerprint was taken by one with other conditions.

    It named the next folder by the conditions that differed. `claims` has those of results that have been removed.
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
        if recovers_otherwise(recorded, conditions):
            differing[RECOVERY] = "other" if RECOVERY in conditions else "none"
        if not differing:
            break
        fingerprint = digest([fingerprint, differing])
        found.append(fingerprint)
    return found + _beside_in_one_plan(fingerprint, conditions)


def _beside_in_one_plan(fingerprint: str, conditions: Mapping[str, str]) -> list[str]:
    """Variants with other `recovery` settings never shared a folder, whatever their results said."""
    return [digest([fingerprint, {RECOVERY: conditions.get(RECOVERY, "none")}])]


def keep_way_to_former_folders(claims: Path, folder: Path) -> None:
    """Before a folder is removed. The first release wrote no claims."""
    with suppress(OSError, ValueError):
        relied_on = json.loads((folder / "stage.json").read_bytes()).get("relied_on")
        if relied_on and not (claims / folder.name).exists():
            atomic.write_text(claims / folder.name, json.dumps(relied_on))
