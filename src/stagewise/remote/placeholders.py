"""Copies the records of the remote's work into the store, as placeholders.

Planning then treats that work like local work: it compares code and data, chooses a folder, and asks about edits.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from stagewise.file_digests import text_digest
from stagewise.provenance.edits import edits_between
from stagewise.provenance.made_from import Inputs, Kept, MadeFrom
from stagewise.remote.manifests import Manifest, continues, fingerprint_of
from stagewise.store import atomic, locks
from stagewise.store.attempts import save_attempt
from stagewise.store.folders import StageFolder, Store
from stagewise.store.records import MADE_FROM_COPY
from stagewise.store.source_archives import read_archive
from stagewise.store.validity import StoredVersion
from stagewise.store.versions import free_version

_SEEN = ".kept-on-remote.json"

Uses = Counter[tuple[str, str | None]]
"""By folder and digest of its weights or files, how many manifests were built on that."""


def best_first(manifests: Iterable[Manifest], run: str, uses: Uses) -> list[Manifest]:
    """Order states of the same work. If it has several results, a forced one wins, and then one with children."""

    def rank(one: Manifest) -> tuple[object, ...]:
        forced_at = one.sent_at if one.record.forced else 0
        children = uses[one.folder, one.record.weights]
        return one.is_done, not one.withholds_files, forced_at, children, one.progress, one.run == run, one.sent_at

    return sorted(manifests, key=rank, reverse=True)


def is_same_work(store: Store, first: MadeFrom, second: MadeFrom) -> bool:
    """Whether both have the same code and data, or one went on from the other after `stagewise keep`."""
    read = functools.partial(read_archive, store)
    return continues(first, second, read, after_edits=True) or continues(second, first, read, after_edits=True)


def predates_forcing(folder: StageFolder, manifest: Manifest) -> bool:
    """Whether the manifest holds a result that the user has forced to be computed again here."""
    record = folder.record()
    if not record.forced or folder.placeholder_mark.exists() or record.state == "done":
        return False
    return not (manifest.record.forced and manifest.sent_at > (folder.path / "stage.json").stat().st_mtime)


def went_on_after_keep(manifest: Manifest) -> bool:
    return any(span.kept for span in manifest.record.made_from.spans)


def _siblings(folder: StageFolder) -> list[StageFolder]:
    paths = sorted(folder.store.path.glob(f"{fingerprint_of(folder.fingerprint)}*"))
    return [folder.store.folder(path.name) for path in paths if path != folder.path]


def _was_redone(folder: StageFolder, inputs: Inputs) -> bool:
    """Whether another folder here computes the result for these inputs. Then someone else's `keep` must not apply."""
    read = functools.partial(read_archive, folder.store)
    own = (one.made_from.spans for one in _siblings(folder) if not one.placeholder_mark.exists())
    return any(spans and not edits_between(spans[-1], inputs, read) for spans in own)


def _has_own_work(folder: StageFolder) -> bool:
    return not folder.placeholder_mark.exists() and (folder.has_work() or bool(folder.record().diverged))


def _is_free(folder: StageFolder) -> bool:
    return not (folder.has_work() or folder.made_from.spans or locks.is_held(folder.lock))


def _home_of(store: Store, manifest: Manifest) -> StageFolder:
    """Choose the local folder. The sender's name is best, as the fingerprints of later stages depend on it."""
    named = store.folder(manifest.folder)
    same = [one for one in (named, *_siblings(named)) if is_same_work(store, manifest.record.made_from, one.made_from)]
    if found := [one for one in same if one == named or one.has_work()]:
        return found[0]
    if _is_free(named) or named.is_built_on_replaced():
        return named
    return same[0] if same else store.folder(free_version(named.path).name)


def place(store: Store, manifests: Sequence[Manifest]) -> bool:
    """Give each work a placeholder, unless it is here. The manifests come best first. Return whether any is new."""
    has_changed, taken = False, set()
    for manifest in manifests:
        if store.has_replaced(manifest.record.made_from.results):
            continue
        folder = _home_of(store, manifest)
        spans = manifest.record.made_from.spans
        if predates_forcing(folder, manifest) or (went_on_after_keep(manifest) and _was_redone(folder, spans[-1])):
            continue
        if folder not in taken and not _has_own_work(folder) and folder.record() != manifest.record:
            with suppress(locks.Taken), locks.hold_if_free(folder.lock):
                write_placeholder(folder, manifest)
                has_changed = True
        taken.add(folder)
        has_changed |= take_decisions(folder, manifest.kept)
    return has_changed


def write_placeholder(folder: StageFolder, manifest: Manifest) -> None:
    """The caller holds the folder's lock."""
    record = manifest.record
    atomic.write_text(folder.placeholder_mark, "")
    atomic.write_text(folder.config, manifest.config)
    for attempt in manifest.attempts:
        save_attempt(folder, attempt)
    atomic.write_text(folder.path / MADE_FROM_COPY, record.made_from.model_dump_json())
    folder.update(**dict(record))


def _seen(folder: StageFolder) -> set[str]:
    with suppress(OSError, ValueError):
        return set(json.loads((folder.path / _SEEN).read_bytes()))
    return set()


def _identity(decision: Kept) -> str:
    return text_digest(decision.model_dump_json())[:16]


def note_decisions(folder: StageFolder, decisions: Sequence[Kept]) -> None:
    """Remember that the remote has these `keep` decisions, so that one which `redo` undoes does not come back."""
    if new := set(map(_identity, decisions)) - _seen(folder):
        atomic.write_text(folder.path / _SEEN, json.dumps(sorted(new | _seen(folder))))


def take_decisions(folder: StageFolder, decisions: Sequence[Kept]) -> bool:
    if not decisions:
        return False
    version, seen = StoredVersion.in_folder(folder), _seen(folder)
    own = version.decisions()
    if new := [
        one for one in decisions if _identity(one) not in seen and one not in own and not _was_redone(folder, one)
    ]:
        version.save_kept([*own, *new])
    note_decisions(folder, decisions)
    return bool(new)
