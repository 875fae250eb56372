"""Finds what `stagewise clean --remote` may delete. Others may share the remote, so their results always stay."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from stagewise.errors import StagewiseError
from stagewise.remote.catalog import Catalog, NameEntry
from stagewise.remote.leases import LEASES, Leases
from stagewise.remote.manifests import FOLDER_NAME, Manifest, step_of

_ORPHAN_SECONDS = 24 * 60 * 60  # a younger file may belong to a manifest that is yet to be written


@dataclass(frozen=True)
class RemoteLeftover:
    name: str
    what: str  # for the user
    size: int
    remove: Callable[[], None]


class RemoteCleaner:
    """`needed` names the local folders that a config, a link or a job uses."""

    def __init__(self, catalog: Catalog, needed: Collection[str]) -> None:
        self.catalog = catalog
        self.remote = catalog.remote
        self.needed = needed
        self.manifests: dict[str, dict[str, Manifest]] = defaultdict(dict)  # by folder and key
        self.names: dict[str, list[NameEntry]] = defaultdict(list)  # by folder
        self.files = self.remote.bucket.under("files")  # before the manifests, which are written after their files
        for family in catalog.families():
            for key, manifest in catalog.manifests(family).items():
                self.manifests[manifest.folder][key] = manifest
        if catalog.has_ignored:
            raise StagewiseError("Nothing was removed, because the files of an unreadable manifest are unknown.")
        for entry in catalog.names():
            self.names[entry.folder].append(entry)
        self.leases = self.remote.bucket.under(LEASES)
        leased = {one.key.split("/")[1] for one in self.leases}
        self.busy = {folder for folder in leased if Leases(self.remote).is_held(folder)}

    def leftovers(self) -> Iterator[RemoteLeftover]:
        staying = self._staying()
        for folder, manifests in self.manifests.items():
            if folder not in staying:
                yield self._old_result(folder, manifests)
            elif folder not in self.busy:
                yield from self._resume_checkpoints(folder, manifests)
        yield from self._orphans()

    def _staying(self) -> set[str]:
        """The folders that are needed here, that another store has used, or that one of those was built on."""
        own = {self.remote.store_id}
        waiting = [
            folder
            for folder, manifests in self.manifests.items()
            if folder in self.needed
            or folder in self.busy
            or {*(one.store_id for one in manifests.values()), *(one.store_id for one in self.names[folder])} != own
        ]
        staying = set()
        while waiting:
            if (folder := waiting.pop()) not in staying:
                staying.add(folder)
                waiting += [
                    name for one in self.manifests.get(folder, {}).values() for name in one.record.made_from.results
                ]
        return staying

    def _old_result(self, folder: str, manifests: dict[str, Manifest]) -> RemoteLeftover:
        others = [one.key for one in self.leases if one.key.split("/")[1] == folder]
        others += [entry.key for entry in self.names[folder]]

        def remove() -> None:
            self.catalog.remove(manifests, ())
            self.remote.bucket.delete(others)

        blobs = {blob.key: blob.size for one in manifests.values() for blob in one.files.values()}
        return RemoteLeftover(folder, f"old result{self._description(folder)}", sum(blobs.values()), remove)

    def _description(self, folder: str) -> str:
        return f" of {self.names[folder][0].name}" if self.names[folder] else ""

    def _resume_checkpoints(self, folder: str, manifests: dict[str, Manifest]) -> Iterator[RemoteLeftover]:
        """A finished stage keeps its result, its milestones and its best checkpoints."""
        trimmed = {}
        for key, one in manifests.items():
            kept = {
                name: blob
                for name, blob in one.files.items()
                if blob.is_milestone or step_of(name) in (None, *one.record.kept)
            }
            if one.is_done and len(kept) < len(one.files):
                trimmed[key] = one.model_copy(update={"files": kept})
        staying = list({**manifests, **trimmed}.values())
        used = {blob.key for one in staying for blob in one.files.values()}
        freed = {
            blob.key: blob.size for key in trimmed for blob in manifests[key].files.values() if blob.key not in used
        }

        def remove() -> None:
            for key, manifest in trimmed.items():
                self.catalog.add(key.split("/")[1], manifest)
            self.catalog.remove({key: manifests[key] for key in trimmed}, staying)

        if freed:
            what = f"resume checkpoints{self._description(folder)}, which is finished"
            yield RemoteLeftover(folder, what, sum(freed.values()), remove)

    def _orphans(self) -> Iterator[RemoteLeftover]:
        used = {blob.key for found in self.manifests.values() for one in found.values() for blob in one.files.values()}
        by_folder = defaultdict(list)
        for one in self.files:
            if one.key.rpartition(".")[0] not in used:
                by_folder[one.key.split("/")[1]].append(one)
        for folder, parts in by_folder.items():
            is_old = self.remote.now() - max(one.modified for one in parts) > _ORPHAN_SECONDS
            if is_old and folder not in self.busy and re.fullmatch(FOLDER_NAME, folder):
                remove = partial(self.remote.bucket.delete, [one.key for one in parts])
                yield RemoteLeftover(
                    folder, "parts of a transfer that was cut off", sum(one.size for one in parts), remove
                )
