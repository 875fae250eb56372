"""What a notebook had defined when it last called `stagewise.run`, for the commands that run outside it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stagewise.provenance.sources import NOTEBOOK, Sources
from stagewise.store import atomic
from stagewise.store.folders import Store


def _file(store: Store, run: str) -> Path:
    return store.path / "notebooks" / f"{run}.json"


def _definitions(store: Store, run: str) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(_file(store, run).read_bytes()))
    return {}


def save_definitions(store: Store, run: str, definitions: Mapping[str, str]) -> None:
    atomic.write_text(_file(store, run), json.dumps({**_definitions(store, run), **definitions}, indent=2))


def sources_for(store: Store, run: str) -> Sources:
    """Today's code for the config of that name."""
    text = "\n".join(sorted(_definitions(store, run).values()))
    return Sources({NOTEBOOK: text.encode()} if text else {})
