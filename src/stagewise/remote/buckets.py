"""The five operations that a remote needs, and a folder that offers them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from stagewise.config.remote_address import is_bucket
from stagewise.errors import StagewiseError, needs_extra
from stagewise.store import atomic


class RemoteError(StagewiseError):
    """A request has failed. The message is only the cause."""


class Refused(RemoteError):
    """The request has arrived, but the credentials or the bucket are wrong."""


class Listed(NamedTuple):
    key: str
    size: int
    modified: float  # a Unix time, by the remote's clock


class Bucket(Protocol):
    """Objects by key. Each method may raise RemoteError."""

    def get(self, key: str, limit: int) -> list[bytes]:
        """Return the object in blocks; none if it is missing or has more than `limit` bytes."""

    def put(self, key: str, data: bytes) -> None:
        """Write the object, whole or not at all."""

    def create(self, key: str, data: bytes) -> bool:
        """Write the object unless it exists. Of several callers, only one gets True."""

    def under(self, prefix: str) -> list[Listed]:
        """List the objects whose keys begin with `prefix` and a slash."""

    def delete(self, keys: Sequence[str]) -> None:
        """Delete those of the objects that exist."""


def open_bucket(address: str, *, may_create: bool) -> Bucket:
    """`may_create` allows making a folder whose parent exists. A bucket is never made."""
    if not is_bucket(address):
        return FolderBucket(Path(address), may_create=may_create)
    with needs_extra(f"The remote {address}", "remote"):
        from stagewise.remote.object_stores import ObjectBucket

        return ObjectBucket(address)


class FolderBucket:
    """A folder as a bucket. If it disappears, as when a disk is unmounted, that is an outage."""

    def __init__(self, root: Path, *, may_create: bool) -> None:
        self.root = root
        self.may_create = may_create

    @contextmanager
    def _request(self) -> Iterator[None]:
        try:
            if self.may_create and self.root.parent.is_dir():
                self.root.mkdir(exist_ok=True)
                self.may_create = False
            if not self.root.is_dir():
                raise RemoteError("there is no such folder")
            yield
        except PermissionError as error:
            raise Refused(f"{error.filename}: {error.strerror}") from None
        except OSError as error:
            raise RemoteError(error.strerror or str(error)) from None

    def get(self, key: str, limit: int) -> list[bytes]:
        path = self.root / key
        with self._request(), suppress(FileNotFoundError):
            if path.is_file() and path.stat().st_size <= limit:
                return [path.read_bytes()]
        return []

    def put(self, key: str, data: bytes) -> None:
        path = self.root / key
        temporary = atomic.temporary_name(path)
        with self._request():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_bytes(data)
                atomic.sync(temporary)
                temporary.replace(path)
                atomic.sync(path.parent)
            finally:
                temporary.unlink(missing_ok=True)

    def create(self, key: str, data: bytes) -> bool:
        path = self.root / key
        with self._request():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                return False
        self.put(key, data)
        return True

    def under(self, prefix: str) -> list[Listed]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        found = []
        with self._request():
            for parent, _, names in os.walk(self.root / prefix, onerror=fail):
                for path in (Path(parent, name) for name in names):
                    try:
                        status = path.stat()
                    except FileNotFoundError:
                        continue
                    found.append(Listed(path.relative_to(self.root).as_posix(), status.st_size, status.st_mtime))
        return found

    def delete(self, keys: Sequence[str]) -> None:
        with self._request():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)
