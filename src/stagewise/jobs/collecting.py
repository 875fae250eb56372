"""Makes the folder of a `${results:...}`: a link to each variant's result, and variants.json."""

import json
from pathlib import Path
from typing import Any

from stagewise.plan.tasks import FILES
from stagewise.store import atomic
from stagewise.store.records import record_in


def collect_variants(members: str, out: Path) -> None:
    """`members` is a JSON list, with the paths of each variant's folder and metrics. A diverged variant has none."""
    entries = []
    for member in json.loads(members):
        entry = {"name": member["name"], "values": member["values"], "diverged": "folder" not in member}
        entry["metrics"] = _metrics(member.get("metrics"))
        if "test" in member:
            entry["test"] = _metrics(member["test"])
        if "folder" in member:
            folder = Path(member["folder"])
            atomic.symlink(out / member["name"], folder)
            # Links have no checksum, so this makes the task's files differ whenever a result does.
            entry["checksum"] = record_in(folder.parent if folder.name == FILES else folder).weights
        entries.append(entry)
    atomic.write_text(out / "variants.json", json.dumps(entries, indent=2, ensure_ascii=False) + "\n")


def _metrics(file: str | None) -> Any:
    return json.loads(Path(file).read_bytes())["metrics"] if file else {}
