"""One writer for each stage among all machines.

A lease is the object leases/<folder>/<number> with the highest number. Taking it means creating the next number, which
only one writer can do. Its holder then rewrites it now and then, and it runs out if that stops.
"""

import getpass
import json
import os
import socket
from contextlib import suppress

from pydantic import BaseModel, ConfigDict

from stagewise.provenance.made_from import MadeFrom
from stagewise.remote.buckets import Listed
from stagewise.remote.catalog import MAX_BYTES
from stagewise.remote.connection import Remote

LEASES = "leases"


def lease_seconds() -> float:
    return float(os.environ.get("STAGEWISE_LEASE_SECONDS", 180))


class Lease(BaseModel):
    """The contents of a lease."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    store_id: str = ""
    who: str = "another machine"
    seconds: float  # for which it lasts after it was written; 0 once it is released
    made_from: MadeFrom = MadeFrom()  # what its holder trains with


class Leases:
    """All processes of a store act as one holder. The store's locks keep them apart."""

    def __init__(self, remote: Remote, store_id: str | None = None) -> None:
        self.remote = remote
        self._store_id = store_id

    @property
    def store_id(self) -> str:
        return self._store_id or self.remote.store_id

    def _newest(self, folder: str) -> tuple[int, Listed | None]:
        listed = {one.key.rpartition("/")[2]: one for one in self.remote.bucket.under(f"{LEASES}/{folder}")}
        number = max((int(name) for name in listed if name.isascii() and name.isdigit()), default=0)
        return number, listed.get(str(number))

    def _current(self, folder: str) -> tuple[int, Lease | None]:
        """Return the highest number, and its lease unless that has run out."""
        number, listed = self._newest(folder)
        if listed is None:
            return number, None
        lease = Lease(seconds=lease_seconds())  # in a folder, a new lease is empty for a moment
        with suppress(ValueError):
            lease = Lease.model_validate(json.loads(b"".join(self.remote.bucket.get(listed.key, MAX_BYTES))))
        is_live = lease.seconds > 0 and self.remote.now() - listed.modified < lease.seconds
        return number, lease if is_live else None

    def is_held(self, folder: str) -> bool:
        return self._current(folder)[1] is not None

    def holder(self, folder: str) -> Lease | None:
        """Return the lease if another store holds it."""
        lease = self._current(folder)[1]
        return lease if lease and lease.store_id != self.store_id else None

    def claim(self, folder: str, made_from: MadeFrom) -> Lease | None:
        """Take or renew the lease. If another store holds it, return that store's."""
        own = Lease(store_id=self.store_id, who=_who(), seconds=lease_seconds(), made_from=made_from)
        text = json.dumps(own.model_dump()).encode()
        while True:
            number, lease = self._current(folder)
            if lease is None:
                if self.remote.bucket.create(f"{LEASES}/{folder}/{number + 1}", text):
                    return None
                if self._newest(folder)[0] <= number:  # a listing may lag behind
                    return Lease(seconds=lease_seconds())
            elif lease.store_id != own.store_id:
                return lease
            else:
                self.remote.bucket.put(f"{LEASES}/{folder}/{number}", text)
                if self._newest(folder)[0] == number:
                    return None

    def release(self, folder: str) -> None:
        number, lease = self._current(folder)
        if lease and lease.store_id == self.store_id:
            self.remote.bucket.put(f"{LEASES}/{folder}/{number}", Lease(seconds=0).model_dump_json().encode())


def _who() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()} on {socket.gethostname()}"
    return socket.gethostname()
