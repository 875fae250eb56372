"""Moves files to and from the remote, in parts. Each file's checksum is checked as it passes."""

import hashlib
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from stagewise.checkpoints.checksums import CheckpointHash
from stagewise.errors import StagewiseError
from stagewise.remote.connection import Remote
from stagewise.remote.manifests import PART_BYTES, Blob
from stagewise.remote.secret_scans import SecretScan
from stagewise.store import atomic
from stagewise.terminal import progress

Answer = TypeVar("Answer")

_BYTES_IN_FLIGHT = 3 * PART_BYTES
_REQUESTS_IN_FLIGHT = 16


class DamagedFile(StagewiseError):
    """A file is incomplete, or does not match its checksum."""

    def __init__(self, subject: object, blob: Blob) -> None:
        super().__init__(f"{subject} is damaged or incomplete")
        self.blob = blob


def _in_parallel(requests: Iterable[tuple[int, Callable[[], Answer]]]) -> Iterator[Answer]:
    """Yield the answers in order. Each request comes with its size, so that only a few parts are in memory."""
    waiting: deque[tuple[int, Future[Answer]]] = deque()
    pool = ThreadPoolExecutor(_REQUESTS_IN_FLIGHT)
    try:
        for size, request in requests:
            waiting.append((size, pool.submit(request)))
            while sum(size for size, _ in waiting) > _BYTES_IN_FLIGHT or len(waiting) > 2 * _REQUESTS_IN_FLIGHT:
                yield waiting.popleft()[1].result()
        while waiting:
            yield waiting.popleft()[1].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def upload(remote: Remote, folder_name: str, files: Mapping[Path, Blob]) -> dict[Path, Blob]:
    """Send the first `size` bytes of each file, under a new key. Return the blobs with their keys."""
    sent: dict[Path, Blob] = {}

    def requests() -> Iterator[tuple[int, Callable[[], None]]]:
        for path, local in files.items():
            blob, crc = local.model_copy(update={"key": f"files/{folder_name}/{uuid.uuid4().hex}"}), 0
            checksum = CheckpointHash(blob.size) if blob.has_trailer else hashlib.sha256()
            scan = SecretScan(str(path), is_weights=blob.has_trailer or path.suffix in (".safetensors", ".distcp"))
            with path.open("rb") as file:
                for key, size in blob.parts():
                    if remote.closed.is_set():
                        raise StagewiseError("The transfer was stopped.")
                    part = file.read(size)
                    scan.update(part)
                    yield size, partial(remote.patiently, partial(remote.bucket.put, key, part))
                    checksum.update(part)
                    crc = zlib.crc32(part, crc)
            if checksum.hexdigest() != blob.checksum:
                raise DamagedFile(path, blob)
            sent[path] = blob.model_copy(update={"crc": crc})

    for _ in _in_parallel(requests()):
        pass
    return sent


def download(remote: Remote, label: str, folder: Path, files: Mapping[str, Blob]) -> None:
    """Write the files into the folder, each whole or not at all. Those that it has are skipped."""
    missing = {name: blob for name, blob in files.items() if not (folder / name).is_file()}
    requests = (
        (size, partial(remote.patiently, partial(remote.bucket.get, key, size)))
        for blob in missing.values()
        for key, size in blob.parts()
    )
    total = sum(blob.size for blob in missing.values())
    with closing(_in_parallel(requests)) as parts, progress(f"Downloading {label}", total) as advance:  # type: ignore[type-var]
        for name, blob in missing.items():
            crc = 0
            with atomic.replacing(folder / name) as temporary, temporary.open("wb") as file:
                for _, size in blob.parts():
                    blocks = next(parts)
                    if sum(map(len, blocks)) != size:
                        raise DamagedFile(name, blob)
                    for block in blocks:
                        crc = zlib.crc32(block, crc)
                        file.write(block)
                    atomic.start_syncing(file, size)
                    advance(size)
                if crc != blob.crc:
                    raise DamagedFile(name, blob)
                if blob.is_executable:
                    temporary.chmod(temporary.stat().st_mode | 0o111)
