"""A store's connection to its remote: the first check, the remote's clock, and waiting out an outage."""

import functools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from stagewise.errors import StagewiseError
from stagewise.plan.fingerprints import digest
from stagewise.remote.buckets import Bucket, Refused, RemoteError, open_bucket
from stagewise.store import atomic, locks
from stagewise.store.folders import Store
from stagewise.terminal import duration_text

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_LONGEST_PAUSE = 15
_CLOCK = "clock"


def patience_seconds() -> float:
    """How long a command that has nothing else to do waits for the remote."""
    return float(os.environ.get("STAGEWISE_REMOTE_WAIT_SECONDS", 1800))


class LongOutage(StagewiseError):
    """The remote has not answered for as long as a command waits."""


class Remote:
    """One remote, as seen from one store. Threads may share it."""

    def __init__(self, store: Store, address: str) -> None:
        self.store = store
        self.address = address
        self.state = store.path / "remotes" / digest(address)  # what this store has cached or left there
        self.failure: str | None = None  # why the last write has failed
        self.transferred_at = 0.0  # when a request of `patiently` last succeeded
        self.closed = threading.Event()
        self.may_create = False
        self._clock_offset = 0.0

    @functools.cached_property
    def bucket(self) -> Bucket:
        return open_bucket(self.address, may_create=self.may_create)

    @functools.cached_property
    def store_id(self) -> str:
        """Names this store in leases and manifests. A copy of the store gets another."""
        file = self.store.path / "remotes" / "id"
        with locks.hold(self.store.lock("remote-id"), lambda holder: None):
            if not file.exists():
                atomic.write_text(file, uuid.uuid4().hex)
        return digest([file.read_text(), file.stat().st_ino])

    @property
    def _was_reached(self) -> Path:
        return self.state / "reached"

    def connect(self, *, writes: bool, tolerates_outage: bool = False) -> None:
        """Raise unless the remote works. An outage is tolerated only at an address that has worked before."""
        self.may_create = writes and not self._was_reached.exists()
        try:
            if writes:
                self.ping()
            else:
                self.bucket.under(_CLOCK)
        except RemoteError as error:
            if isinstance(error, Refused) or not (tolerates_outage and self._was_reached.exists()):
                raise StagewiseError(
                    f"The remote {self.address} cannot be {'written' if writes else 'read'}: {error}. Check its "
                    "address, that it exists, your credentials and the network. To go on without it: --config remote="
                ) from None
            self.failure = str(error)
            log.warning("The remote %s does not answer: %s. The run goes on without it for now.", self.address, error)
        else:
            if writes and not self._was_reached.exists():
                atomic.write_text(self._was_reached, self.address)

    def ping(self) -> None:
        """Write to the remote, and read its clock. Leases go by that clock, as those of machines may be wrong."""
        self.bucket.put(f"{_CLOCK}/now", b"")
        modified = max((one.modified for one in self.bucket.under(_CLOCK)), default=time.time())
        self._clock_offset = modified - time.time()
        self.failure = None

    def now(self) -> float:
        return time.time() + self._clock_offset

    def patiently(self, request: Callable[[], Answer]) -> Answer:
        """Repeat the request until it succeeds, or until the outage has lasted too long."""
        began, pause = time.monotonic(), 0.5
        while True:
            try:
                answer = request()
            except RemoteError as error:
                if self.failure is None:
                    log.warning("The remote %s does not answer: %s. Trying again.", self.address, error)
                self.failure = str(error)
                if time.monotonic() - began > patience_seconds() or self.closed.wait(pause):
                    raise self.gave_up(time.monotonic() - began) from None
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self.transferred_at = time.monotonic()
                return answer

    def gave_up(self, seconds: float) -> LongOutage:
        return LongOutage(f"The remote {self.address} has not answered for {duration_text(seconds)}: {self.failure}.")
