"""Downloads weights and pins them, so that every later run gets the version that was fetched first."""

import http.client
import json
import logging
import os
import time
import urllib.error
import urllib.request
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

from stagewise import secret_values
from stagewise.config.hub_repositories import Repository
from stagewise.errors import StagewiseError, how_to_continue, some_of
from stagewise.file_digests import file_digest
from stagewise.plan.stages import ADAPTER_CONFIG, ADAPTER_FILES
from stagewise.store import atomic, locks
from stagewise.store.folders import SourceFolder
from stagewise.store.job_context import JobContext, TaskContext
from stagewise.tensor_files.stored_tensors import UnreadableCheckpoint
from stagewise.terminal import progress
from stagewise.weights.formats.detection import CheckpointFile, open_checkpoint, shard_names
from stagewise.weights.sources.locating import SUFFIXES, USUAL_NAMES, HubFile, open_local, remote, verified
from stagewise.weights.sources.repositories import download_repository, explaining_hub_errors

log = logging.getLogger(__name__)


_TIMEOUT_SECONDS = 60
_PAUSES_SECONDS = (0.5, 1, 2)
_BLOCK = 1 << 20


def fetch_source(job: JobContext | TaskContext) -> None:
    """Download into the store, so that compute nodes need neither the network nor the Hub's cache."""
    source, folder = job.argument, job.store.source(job.argument)
    with locks.hold(folder.path / "lock", lambda holder: None):
        pin = folder.pin()
        if not folder.is_whole():
            repository = Repository.at(source)
            pin = download_repository(repository, job.store) if repository else _download(source, folder)
            atomic.write_text(folder.pin_file, json.dumps(pin, indent=2) + "\n")
        log.info("%s is pinned to %s.", pin["source"], pin.get("commit") or f"SHA-256 {pin['sha256']}")
        atomic.write_text(folder.fetched, "")


def _download(source: str, folder: SourceFolder) -> dict[str, Any]:
    """Download the pinned version, or else the newest. Return the pin."""
    where, pin = remote(source), folder.pin()
    assert where is not None
    if not isinstance(where, HubFile):
        checksum = _from_url(where, folder.files / "download", pin.get("sha256"))
        return {"source": source, "sha256": checksum, "files": ["download"]}
    commit, files = _from_hub(where, pin.get("commit"), pin["files"][0] if pin else None)
    for file in files:
        atomic.hard_link(file.resolve(), folder.files / file.name)
    return {"source": source, "commit": commit, "files": [file.name for file in files]}


def open_fetched(folder: SourceFolder) -> CheckpointFile:
    atomic.wait_until_visible(folder.pin_file)
    pin = folder.pin()
    path = folder.files / pin["files"][0]
    if "sha256" in pin and file_digest(path) != pin["sha256"]:
        path.unlink()
        folder.fetched.unlink(missing_ok=True)
        raise StagewiseError(f"{path} did not match its checksum. To have it downloaded again, {how_to_continue()}.")
    return verified(open_checkpoint(path))


_downloads: list[TemporaryDirectory[str]] = []  # removed when the process ends


def open_source(source: str | os.PathLike[str]) -> CheckpointFile:
    """Open and verify a source without pinning it, for commands and the Python interface."""
    return verified(open_unverified(source))


def open_unverified(source: str | os.PathLike[str]) -> CheckpointFile:
    """Open a source without verifying its checksum, which would read all its tensors."""
    where = remote(source) if isinstance(source, str) else None
    if where is None:
        return open_local(Path(source))
    if isinstance(where, HubFile):
        return open_checkpoint(_from_hub(where)[1][0])
    _downloads.append(TemporaryDirectory())
    path = Path(_downloads[-1].name, "download")
    _from_url(where, path)
    return open_checkpoint(path)


def _from_url(url: str, path: Path, pinned: str | None = None) -> str:
    """Download a checkpoint, which must have the checksum `pinned` if there is one. Returns its checksum."""
    with atomic.replacing(path) as temporary:
        download(url, temporary)
        try:
            open_checkpoint(temporary)
        except UnreadableCheckpoint as error:
            raise StagewiseError(str(error).replace(str(temporary), url)) from None
        checksum = file_digest(temporary)
        if pinned not in (None, checksum):
            raise StagewiseError(
                f"{url} has changed since it was pinned. To train from the new file, add #2 to the end of the URL."
            )
    return checksum


def _from_hub(where: HubFile, commit: str | None = None, name: str | None = None) -> tuple[str, list[Path]]:
    """Return the commit and the files in the Hub's cache: one file, an index and shards, or an adapter and config."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    def download(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(where.repo, file, revision=commit or where.revision))

    with explaining_hub_errors(where):
        file = where.file
        if file is None or not file.endswith((*SUFFIXES, ".index.json")):
            file = _weights_file(where, commit or where.revision, name)
        first = download(file)
        commit = first.parents[file.count("/")].name
        beside = shard_names(first) if file.endswith(".index.json") else []
        files = [first, *(download(Path(file).with_name(name).as_posix()) for name in beside)]
        if first.name in ADAPTER_FILES:
            with suppress(EntryNotFoundError):
                files.append(download(Path(file).with_name(ADAPTER_CONFIG).as_posix()))
    open_checkpoint(first)
    return commit, files


def _weights_file(where: HubFile, revision: str | None, name: str | None) -> str:
    """Choose the weights file in a repository or one of its folders. `name` is the pinned file, if any."""
    import huggingface_hub

    try:
        listed = huggingface_hub.list_repo_files(where.repo, revision=revision)
    except Exception as error:
        if getattr(error, "response", None) is not None:
            raise
        # Offline, use the cache. It may be incomplete, so look up only the usual names.
        paths = [Path(where.file or "", usual).as_posix() for usual in ([name] if name else USUAL_NAMES)]
        cached = [huggingface_hub.try_to_load_from_cache(where.repo, path, revision=revision) for path in paths]
        if not (listed := [path for path, found in zip(paths, cached, strict=True) if isinstance(found, str)]):
            raise
    if where.file in listed:
        return where.file
    in_folder = {Path(file).name: file for file in listed if Path(file).parent == Path(where.file or "")}
    indexes = [key for key in in_folder if key.endswith(".index.json")]
    candidates = [name, *USUAL_NAMES]
    if len(indexes) == 1:
        candidates += indexes
    for candidate in candidates:
        if candidate and candidate in in_folder:
            return in_folder[candidate]
    weights = [file for file in in_folder.values() if file.endswith(SUFFIXES)]
    if len(weights) != 1:
        found = some_of(file for file in listed if file.endswith(SUFFIXES)) or "none"
        raise StagewiseError(f"{where} does not identify one weights file. The repository has: {found}.")
    return weights[0]


class _ConnectionFailed(Exception):
    """A network or server failure that is worth a retry."""


def download(url: str, path: Path) -> None:
    """Download to `path`, with a few retries. An `OSError` raised here always comes from the disk."""
    for pause in (*_PAUSES_SECONDS, None):
        try:
            _download_once(url, path)
        except _ConnectionFailed as error:
            if pause is None:
                tries = len(_PAUSES_SECONDS) + 1
                raise StagewiseError(
                    f"{url} could not be fetched in {tries} tries: {error}. Try again later."
                ) from None
            log.info("%s: %s. Trying again.", url, error)
            time.sleep(pause)
        else:
            return


def _request(url: str) -> urllib.request.Request:
    """Build a request with the URL's credentials in a header, as urllib needs. Redirects do not get that header."""
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if credentials:
        user, _, password = map(unquote, credentials.partition(":"))
        request.add_unredirected_header("Authorization", f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}")
    return request


def _download_once(url: str, path: Path) -> None:
    with _network_errors(url):
        response = urllib.request.urlopen(_request(secret_values.reveal(url)), timeout=_TIMEOUT_SECONDS)
    size = int(response.headers.get("Content-Length") or 0)
    with response, path.open("wb") as file, progress(f"Fetching {url}", size) as advance:
        while True:
            with _network_errors(url):
                block = response.read(_BLOCK)
            if not block:
                break
            advance(file.write(block))
    if path.stat().st_size < size:
        raise _ConnectionFailed("the download was cut off")


@contextmanager
def _network_errors(url: str) -> Iterator[None]:
    """Context that raises `_ConnectionFailed` for failures worth a retry, and `StagewiseError` for the others."""
    try:
        yield
    except urllib.error.HTTPError as error:
        if error.code < 500 and error.code not in (408, 429):
            raise StagewiseError(f"{url} could not be fetched: {error}") from None
        raise _ConnectionFailed(error) from None
    except http.client.IncompleteRead:
        raise _ConnectionFailed("the download was cut off") from None
    except (ValueError, http.client.InvalidURL) as error:
        raise StagewiseError(f"{url} could not be fetched: {error}") from None
    except (OSError, http.client.HTTPException) as error:
        raise _ConnectionFailed(f"the connection failed ({error})") from None
