"""Which Slurm job was last submitted for an output."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from stagewise.plan.fingerprints import digest
from stagewise.runtime import slurm
from stagewise.store import atomic
from stagewise.store.folders import Store


@dataclass(frozen=True)
class Submission:
    """A Slurm job of some run. Its file stores these fields."""

    number: str
    name: str  # to detect that Slurm has reused the number
    plan: str

    def state_in(self, queue: dict[str, slurm.QueuedJob]) -> str | None:
        """The job's state; None once it has ended."""
        found = queue.get(self.number)
        return found.state if found and found.name == self.name and found.state not in slurm.ENDED else None


def _file(store: Store, output: Path) -> Path:
    return store.path / "jobs" / digest(str(output))


def save_submission(store: Store, output: Path, submission: Submission) -> None:
    atomic.write_text(_file(store, output), json.dumps(asdict(submission)))


def last_submission(store: Store, output: Path) -> Submission | None:
    file = _file(store, output)
    return Submission(**json.loads(file.read_bytes())) if file.exists() else None


def all_submissions(store: Store) -> list[Submission]:
    return [Submission(**json.loads(file.read_bytes())) for file in store.path.glob("jobs/[!.]*")]
