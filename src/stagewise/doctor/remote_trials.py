"""Tries the remote from this machine: reads, writes, and writers that race for a lease."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from stagewise.doctor.findings import Check
from stagewise.errors import StagewiseError
from stagewise.provenance.made_from import MadeFrom
from stagewise.remote.connection import Remote
from stagewise.remote.leases import LEASES, Leases

WRITES = Check("The remote can be written", "Check its address, that it exists, your credentials and the network.")
READS = Check("The remote returns and lists what was written", "Allow these credentials to read and to list.")
ONE_WINNER = Check(
    "Of several writers that race for a lease, one wins",
    "Use a store with conditional writes (If-None-Match), or upgrade this one. Until then, two runs may train the "
    "same stage. Neither overwrites the other's result.",
)
DELETES = Check("Old checkpoints can be deleted there", "Allow these credentials to delete, or the remote keeps all.")

_RACES = 10
_WRITERS = 8


def try_remote(remote: Remote) -> Iterator[tuple[Check, str | None]]:
    """Yield each check with its problem, if any. The trial's objects are deleted."""
    prefix, data = f"{LEASES}/doctor-{uuid.uuid4().hex[:8]}", os.urandom(1 << 20)
    key = f"{prefix}/data"

    def write() -> None:
        remote.connect(writes=True)
        remote.bucket.put(key, data)

    def read() -> str | None:
        if b"".join(remote.bucket.get(key, len(data))) != data:
            return "An object came back changed, or not at all."
        is_listed = [(one.key, one.size) for one in remote.bucket.under(prefix)] == [(key, len(data))]
        return None if is_listed else "A new object is missing from the listing."

    def race() -> str | None:
        winners = [_winners(remote, f"{prefix.partition('/')[2]}/{number}") for number in range(_RACES)]
        return None if set(winners) == {1} else f"Of {_WRITERS} writers, so many won each race: {winners}."

    def delete() -> str | None:
        remote.bucket.delete([one.key for one in remote.bucket.under(prefix)])
        return "Deleted objects are still listed." if remote.bucket.under(prefix) else None

    trials: dict[Check, Callable[[], str | None]] = {WRITES: write, READS: read, ONE_WINNER: race, DELETES: delete}
    for check, trial in trials.items():
        try:
            problem = trial()
        except StagewiseError as error:
            problem = str(error).partition(" Check its")[0]
        yield check, problem
        if problem and check is WRITES:
            return


def _winners(remote: Remote, folder: str) -> int:
    barrier = threading.Barrier(_WRITERS)

    def claim(writer: int) -> bool:
        barrier.wait()
        return Leases(remote, store_id=str(writer)).claim(folder, MadeFrom()) is None

    with ThreadPoolExecutor(_WRITERS) as pool:
        return sum(pool.map(claim, range(_WRITERS)))
