"""Which Slurm job was last submitted for an output."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from stagewise import slurm
from stagewise.plan.fingerprints import digest
from stagewise.store import atomic
from stagewise.store.folders import STORE

_FOLDER = STORE / "jobs"


@dataclass(frozen=True)
class Submission:
    number: str
    name: str  # tells that the number has not been given to another job
    plan: str

    def save(self, output: Path) -> None:
        atomic.write_text(_FOLDER / digest(str(output)), json.dumps(asdict(self)))

    def state_in(self, queue: dict[str, slurm.Queued]) -> str | None:
        """None once it has ended."""
        found = queue.get(self.number)
        return found.state if found and found.name == self.name and found.state not in slurm.ENDED else None


def last_for(output: Path) -> Submission | None:
    note = _FOLDER / digest(str(output))
    return Submission(**json.loads(note.read_bytes())) if note.exists() else None


def all_submissions() -> list[Submission]:
    return [Submission(**json.loads(note.read_bytes())) for note in _FOLDER.glob("[!.]*")]
