"""Brings the remote up to date with one folder: files first, then the manifest, and only then deletes older ones."""

import functools
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from stagewise.jobs.kinds import pins_of
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.provenance.made_from import MadeFrom
from stagewise.remote.buckets import Refused
from stagewise.remote.catalog import Catalog
from stagewise.remote.contents import Contents, local_progress
from stagewise.remote.file_transfers import upload
from stagewise.remote.leases import Leases
from stagewise.remote.manifests import Blob, Manifest, continues, family_of, has_same_pins, step_of
from stagewise.remote.placeholders import note_decisions
from stagewise.remote.sample_scans import refuse_samples_in
from stagewise.remote.secret_scans import refuse_secrets_in
from stagewise.store.folders import FROZEN_WEIGHTS
from stagewise.store.source_archives import read_archive

_ONE_UPLOAD = threading.Lock()  # bounds the memory


def has_anything_to_send(catalog: Catalog, result: Stage | Task) -> bool:
    progress = local_progress(catalog.store, result)
    folder = catalog.store.folder(result.fingerprint)
    return (progress.is_done or progress.has_diverged or progress.step >= 0) and not folder.is_built_on_replaced()


def same_work(catalog: Catalog, result: Stage | Task, manifests: Iterable[Manifest]) -> list[Manifest]:
    """Return the manifests that stand for the local folder: they have its name, code and data, and any final bits."""
    folder = catalog.store.folder(result.fingerprint)
    record, pins = folder.record(), pins_of(catalog.store, result)
    return [
        one
        for one in manifests
        if one.folder == folder.fingerprint
        and has_same_pins(one.pins, pins)
        and _continues(catalog, one.record.made_from, record.made_from, after_edits=False)
        and (one.record.weights == record.weights if one.is_done and record.state == "done" else True)
        and (one.record.forced or not record.forced or (one.is_done and record.state == "done"))
    ]


def _continues(catalog: Catalog, later: MadeFrom, earlier: MadeFrom, *, after_edits: bool) -> bool:
    read = functools.partial(read_archive, catalog.store)
    return later == earlier or continues(later, earlier, read, after_edits=after_edits)


def send(catalog: Catalog, plan: Plan, result: Stage | Task) -> bool:
    """Send what the remote lacks, and return whether there was any. The caller holds the folder's sending lock."""
    remote, folder, family = catalog.remote, catalog.store.folder(result.fingerprint), family_of(result)
    manifests = catalog.manifests(family)
    related = {key: one for key, one in manifests.items() if one.folder == folder.fingerprint}
    catalog.take_archives(name for one in related.values() for name in one.archives)
    whole = catalog.whole(blob for one in related.values() for blob in one.files.values())
    same = same_work(catalog, result, related.values())
    outbox = remote.state / "outbox" / folder.fingerprint
    shutil.rmtree(outbox, ignore_errors=True)
    try:
        contents = Contents(folder, result, outbox)
        local = contents.manifest(remote.store_id, plan)
        note_decisions(folder, local.kept)
        earlier = _earlier(catalog, local, related)
        if is_new := not _is_covered(local, same, whole):
            stored = [blob for one in related.values() for blob in one.files.values() if blob.key in whole]
            refuse_secrets_in(local.text(), "Its config or record")  # and then so do its checkpoints
            for path in () if plan.push_samples else contents.checkpoints_except(stored):
                refuse_samples_in(path)
            catalog.send_archives(local.archives.difference(*(one.archives for one in related.values())))
            files = _uploaded(catalog, local, contents.paths, stored)
            if isinstance(result, Stage):
                files = {**_carried(local, earlier.values(), whole, result.checkpointing.keep_last), **files}
            manifest = local.model_copy(update={"files": files, "sent_at": time.time()})
            catalog.add(family, manifest)
        else:  # a kill may have come between a manifest and the deletions
            earlier = {key: one for key, one in earlier.items() if one.progress < local.progress}
    finally:
        shutil.rmtree(outbox, ignore_errors=True)
    if earlier := _replaceable(catalog, local, earlier):
        with suppress(Refused):  # a bucket may forbid deleting
            catalog.remove(earlier, (one for key, one in catalog.manifests(family).items() if key not in earlier))
    return is_new


def _is_covered(local: Manifest, same: list[Manifest], whole: set[str]) -> bool:
    """Whether the remote has all of the local manifest, or has come further."""

    def has(manifest: Manifest, names: Iterable[str]) -> bool:
        return all(name in manifest.files and manifest.files[name].key in whole for name in names)

    def is_usable(manifest: Manifest) -> bool:
        newest = list(manifest.checkpoints.values())[-1:] if not manifest.is_done else []
        return has(manifest, [*manifest.own_files, *(name for files in newest for name in files)])

    usable = [one for one in same if is_usable(one) and (local.withholds_files or not one.withholds_files)]
    if any(one.progress > local.progress for one in usable):
        return True
    level = [one for one in same if one.progress == local.progress]
    return (
        any(
            one in level and has(one, local.own_files) and all(kept in one.kept for kept in local.kept)
            for one in usable
        )
        and all(
            any(step in one.checkpoints and has(one, one.checkpoints[step]) for one in level)
            for step in local.checkpoints
        )
        and all(any(_has_output(one, path, local, has) for one in level) for path in local.outputs)
    )


def _has_output(manifest: Manifest, path: str, local: Manifest, has: Callable[[Manifest, list[str]], bool]) -> bool:
    wanted, found = local.outputs[path], manifest.outputs.get(path)
    if found is None or found.record.files != wanted.record.files or not has(manifest, manifest.files_of_output(path)):
        return False
    identities = [[span.identity for span in one.record.made_from.spans] for one in (found, wanted)]
    return identities[0] == identities[1] and all(kept in found.kept for kept in wanted.kept)


def _earlier(catalog: Catalog, local: Manifest, related: dict[str, Manifest]) -> dict[str, Manifest]:
    """Return the unfinished states that the local one has passed."""
    return {
        key: one
        for key, one in related.items()
        if not one.is_done
        and one.progress <= local.progress
        and one.record.forced == local.record.forced
        and has_same_pins(one.pins, local.pins)
        and _continues(catalog, local.record.made_from, one.record.made_from, after_edits=True)
    }


def _replaceable(catalog: Catalog, local: Manifest, earlier: dict[str, Manifest]) -> dict[str, Manifest]:
    """Another store's state stays while that has the lease, or if this one went on from it with other code or data."""
    own = {key: one for key, one in earlier.items() if one.store_id == local.store_id}
    if own == earlier or Leases(catalog.remote).holder(local.folder):
        return own
    made_from = local.record.made_from
    same = {
        key: one
        for key, one in earlier.items()
        if _continues(catalog, made_from, one.record.made_from, after_edits=False)
    }
    return own | same


def _uploaded(catalog: Catalog, local: Manifest, paths: dict[str, Path], stored: list[Blob]) -> dict[str, Blob]:
    """Send the files whose contents the remote lacks, and return all with their keys."""
    known = {(blob.checksum, blob.size): blob for blob in stored}
    missing = {paths[name]: blob for name, blob in local.files.items() if (blob.checksum, blob.size) not in known}
    with _ONE_UPLOAD:
        known |= {(blob.checksum, blob.size): blob for blob in upload(catalog.remote, local.folder, missing).values()}
    return {
        name: blob.model_copy(update=known[blob.checksum, blob.size].model_dump(include={"key", "crc"}))
        for name, blob in local.files.items()
    }


def _carried(local: Manifest, earlier: Iterable[Manifest], whole: set[str], keep_last: int) -> dict[str, Blob]:
    """Return the earlier checkpoints that retention keeps. They need not be here: a resume takes only the newest."""
    by_step: dict[int, dict[str, Blob]] = {}
    frozen: dict[str, Blob] = {}
    own = {*local.checkpoints, *([local.record.step or 0] if local.is_done else ())}
    for manifest in sorted(earlier, key=lambda one: one.progress):
        for step, files in manifest.checkpoints.items():
            if step not in own and step < max(own, default=0) and all(blob.key in whole for blob in files.values()):
                by_step[step] = files
        frozen |= {name: blob for name, blob in manifest.files.items() if name == FROZEN_WEIGHTS and blob.key in whole}
    last = sorted({*own, *by_step})[-keep_last:]
    carried = {
        name: blob
        for files in by_step.values()
        for name, blob in files.items()
        if blob.is_milestone or step_of(name) in last
    }
    return {**carried, **frozen} if carried else {}
