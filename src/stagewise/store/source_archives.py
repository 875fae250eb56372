"""The zip files that hold source: a run's snapshot, and the modules that each result has reached."""

import functools
import json
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stagewise.errors import StagewiseError, how_to_continue
from stagewise.plan.results import Result
from stagewise.provenance import watching
from stagewise.provenance.made_from import Code
from stagewise.provenance.reachability import Reach
from stagewise.provenance.sources import NOTEBOOK, Sources, archive_name
from stagewise.store import atomic
from stagewise.store.folders import Store


def archive_file(store: Store, name: str) -> Path:
    return store.archives / f"{name}.zip"


def pulled_archive_file(store: Store, name: str) -> Path:
    """An archive from a remote. It lies apart from the others, so that it is compared with and never run."""
    return store.archives / "pulled" / f"{name}.zip"


def save_archive(store: Store, texts: Mapping[str, bytes]) -> str:
    """Save the sources as an archive, and return its name, which is a digest of the contents."""
    name = archive_name(texts)
    if not read_own_archive(store, name):
        with atomic.replacing(archive_file(store, name)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for path, text in sorted(texts.items()):
                entry = zipfile.ZipInfo(f"_outside{path}" if path.startswith("/") else path)
                archive.writestr(entry, text, zipfile.ZIP_DEFLATED, compresslevel=1)
    return name


def read_archive(store: Store, name: str | None) -> Mapping[str, bytes]:
    """Return the archive's sources by path; empty if it is missing or damaged."""
    return read_own_archive(store, name) or _read(pulled_archive_file(store, name or ""))


def read_own_archive(store: Store, name: str | None) -> Mapping[str, bytes]:
    """Like `read_archive`, for code that a run of this project has saved."""
    return _read(archive_file(store, name or ""))


def _read(file: Path) -> Mapping[str, bytes]:
    try:
        return _texts(file.absolute(), file.stat().st_mtime_ns)
    except (OSError, zipfile.BadZipFile, zlib.error):
        return {}


@functools.lru_cache(maxsize=64)
def _texts(file: Path, modified: int) -> Mapping[str, bytes]:
    return watching.read_archive(str(file))


def stored_code(store: Store, sources: Sources, reach: Reach) -> Code:
    """Archive the source of the reached modules, and return their record."""
    if reach.modules:
        save_archive(store, {module.path: module.source for module in reach.modules.values()})
    return sources.describe(reach.modules, reach.roots)


def snapshot_file(store: Store, result: Result) -> Path | None:
    """The archive from which a job imports; None for a plan without one."""
    if result.snapshot is None:
        return None
    file = atomic.wait_until_visible(archive_file(store, result.snapshot))
    if not read_own_archive(store, result.snapshot):
        raise StagewiseError(
            f"{file}, the snapshot of this run's code, is damaged. For a new one, {how_to_continue()}."
        )
    return file


def sources_of(store: Store, result: Result) -> Sources:
    """The code that a job runs."""
    return Sources(read_archive(store, result.snapshot))


def _file(store: Store, run: str) -> Path:
    return store.path / "notebooks" / f"{run}.json"


def _definitions(store: Store, run: str) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(_file(store, run).read_bytes()))
    return {}


def save_definitions(store: Store, run: str, definitions: Mapping[str, str]) -> None:
    atomic.write_text(_file(store, run), json.dumps({**_definitions(store, run), **definitions}, indent=2))


def sources_for(store: Store, run: str) -> Sources:
    """Return the current sources for the named run, including its notebook definitions."""
    text = "\n".join(sorted(_definitions(store, run).values()))
    return Sources({NOTEBOOK: text.encode()} if text else {})
