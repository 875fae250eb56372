"""Downloads one file from a URL."""

import http.client
import logging
import time
import urllib.error
import urllib.request
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from stagewise import secret_values
from stagewise.errors import StagewiseError
from stagewise.terminal import progress

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_PAUSES_SECONDS = (0.5, 1, 2)
_BLOCK = 1 << 20


class _ConnectionFailed(Exception):
    """A failure of the network or the server, which another try may not meet."""


def download(url: str, path: Path) -> None:
    """Download to `path`, with a few retries. An `OSError` from here is the disk's."""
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
    """urllib takes a user and a password only as a header. That is not sent on to where a redirect leads."""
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
    """Tell failures that are worth another try from those that are not."""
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
