"""What a remote holds: manifests, the names of results, source archives, and which files are whole."""

import io
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from stagewise.file_digests import text_digest
from stagewise.provenance import watching
from stagewise.provenance.sources import MAX_MEGABYTES, archive_name
from stagewise.remote.connection import Remote
from stagewise.remote.manifests import FOLDER_NAME, Blob, Manifest
from stagewise.remote.secret_scans import refuse_secrets_in
from stagewise.store import atomic
from stagewise.store.source_archives import archive_file, pulled_archive_file, read_archive, read_own_archive

log = logging.getLogger(__name__)

MANIFESTS = "manifests"
NAMES = "results"
MAX_BYTES = MAX_MEGABYTES * 10**6
"""Of a manifest, and of a source archive."""

_MANIFEST_KEY = re.compile(rf"{MANIFESTS}/(?P<family>[0-9a-f]{{16}})/(?P<checksum>[0-9a-f]{{64}})\.json")
_NAME_KEY = re.compile(rf"{NAMES}/(.+)/([0-9a-f]{{16}})\.({FOLDER_NAME})\.([0-9a-f]{{16}})")


class NameEntry(NamedTuple):
    """An empty object which says that a store uses a result under a name."""

    key: str
    name: str  # <run>/<stage>
    family: str
    folder: str
    store_id: str
    modified: float


class Catalog:
    """Manifests never change, so each is downloaded once, and cached in the store."""

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.store = remote.store
        self._parsed: dict[str, Manifest | None] = {}
        self._tried_archives: set[str] = set()

    def _cache(self, key: str) -> Path:
        return self.remote.state / key

    def cached(self, family: str) -> dict[str, Manifest]:
        """Return a family's manifests by key, as they were when it was last listed. This needs no network."""
        keys = (f"{MANIFESTS}/{family}/{file.name}" for file in self._cache(f"{MANIFESTS}/{family}").glob("*.json"))
        return {key: manifest for key in sorted(keys) if (manifest := self._parse(key))}

    def manifests(self, family: str) -> dict[str, Manifest]:
        """Return a family's manifests by key. It takes one request if none of them is new."""
        before = {file.name: file for file in self._cache(f"{MANIFESTS}/{family}").glob("*.json")}
        listed = (_MANIFEST_KEY.fullmatch(one.key) for one in self.remote.bucket.under(f"{MANIFESTS}/{family}"))
        for match in filter(None, listed):
            if before.pop(self._cache(match[0]).name, None):
                continue
            text = b"".join(self.remote.bucket.get(match[0], MAX_BYTES))
            if text_digest(text) == match["checksum"]:
                self._save(match[0], text)
            elif text:
                self._ignore(match[0], "does not match its checksum")
        for gone in before.values():
            gone.unlink(missing_ok=True)
        return self.cached(family)

    def families(self) -> list[str]:
        """List the whole remote."""
        matches = (_MANIFEST_KEY.fullmatch(one.key) for one in self.remote.bucket.under(MANIFESTS))
        return sorted({match["family"] for match in matches if match})

    def _save(self, key: str, text: bytes) -> None:
        with atomic.replacing(self._cache(key)) as temporary:
            temporary.write_bytes(text)

    def _parse(self, key: str) -> Manifest | None:
        if key not in self._parsed:
            try:
                self._parsed[key] = Manifest.model_validate(json.loads(self._cache(key).read_bytes()))
            except FileNotFoundError:
                return None
            except (ValueError, RecursionError) as error:
                own = error.errors()[0].get("ctx", {}).get("error") if isinstance(error, ValidationError) else None
                self._ignore(key, str(own or "is damaged, or from a newer Stagewise"))
        return self._parsed[key]

    def _ignore(self, key: str, predicate: str) -> None:
        if key not in self._parsed:
            log.warning("%s/%s %s. It is ignored.", self.remote.address, key, predicate)
        self._parsed[key] = None

    @property
    def has_ignored(self) -> bool:
        return None in self._parsed.values()

    def add(self, family: str, manifest: Manifest) -> None:
        text = manifest.text()
        key = f"{MANIFESTS}/{family}/{text_digest(text)}.json"
        self.remote.patiently(lambda: self.remote.bucket.put(key, text))
        self._save(key, text)

    def remove(self, removed: dict[str, Manifest], staying: Iterable[Manifest]) -> None:
        """Delete manifests, and then the files that no other manifest has."""
        used = {blob.key for manifest in staying for blob in manifest.files.values()}
        unused = {blob for manifest in removed.values() for blob in manifest.files.values() if blob.key not in used}
        self.remote.bucket.delete(list(removed))
        for key in removed:
            self._cache(key).unlink(missing_ok=True)
        self.remote.bucket.delete(list({key for blob in unused for key, _ in blob.parts()}))

    def whole(self, blobs: Iterable[Blob]) -> set[str]:
        """Return the keys of the blobs that have all their parts, and that no download has found damaged."""
        stored = [blob for blob in blobs if blob.key]
        prefixes = {blob.key.rpartition("/")[0] for blob in stored}
        sizes = {one.key: one.size for prefix in prefixes for one in self.remote.bucket.under(prefix)}
        whole = (blob for blob in stored if all(sizes.get(key) == size for key, size in blob.parts()))
        return {blob.key for blob in whole if not self.is_damaged(blob)}

    def _damage_mark(self, blob: Blob) -> Path:
        return self.remote.state / "damaged" / blob.key.rpartition("/")[2]

    def note_damage(self, blob: Blob) -> None:
        atomic.write_text(self._damage_mark(blob), "")

    def is_damaged(self, blob: Blob) -> bool:
        return not blob.key or self._damage_mark(blob).exists()

    def names(self, name: str = "") -> list[NameEntry]:
        """List the entries under a name such as demo/short, or all; the newest first."""
        listed = ((one, _NAME_KEY.fullmatch(one.key)) for one in self.remote.bucket.under(f"{NAMES}/{name}".strip("/")))
        entries = [NameEntry(one.key, key[1], key[2], key[3], key[4], one.modified) for one, key in listed if key]
        return sorted(entries, key=lambda entry: -entry.modified)

    def add_name(self, name: str, family: str, folder: str) -> None:
        self.remote.bucket.put(f"{NAMES}/{name}/{family}.{folder}.{self.remote.store_id}", b"")

    def send_archives(self, names: Iterable[str]) -> None:
        for name in names:
            is_own = read_own_archive(self.store, name)
            if texts := read_archive(self.store, name):
                for path, text in texts.items():
                    refuse_secrets_in(text, path)
                file = (archive_file if is_own else pulled_archive_file)(self.store, name)
                self.remote.bucket.put(f"code/{name}.zip", file.read_bytes())

    def take_archives(self, names: Iterable[str]) -> None:
        """Download source archives, to compare them by definition. Without one, any change to a file is an edit."""
        for name in set(names) - self._tried_archives:
            if re.fullmatch("[0-9a-f]{16}", name) and not read_archive(self.store, name):
                packed = b"".join(self.remote.bucket.get(f"code/{name}.zip", MAX_BYTES))
                if _name_of(packed) == name:
                    with atomic.replacing(pulled_archive_file(self.store, name)) as temporary:
                        temporary.write_bytes(packed)
            self._tried_archives.add(name)


def _name_of(packed: bytes) -> str | None:
    with (
        suppress(zipfile.BadZipFile, zlib.error, RuntimeError, EOFError),
        zipfile.ZipFile(io.BytesIO(packed)) as archive,
    ):
        if sum(entry.file_size for entry in archive.infolist()) <= MAX_BYTES:
            return archive_name(watching.read_archive(io.BytesIO(packed)))
    return None
