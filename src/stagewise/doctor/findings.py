"""The test job's checks and findings. Each finding is written at once, as the job may be killed at any time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from stagewise.errors import StagewiseError
from stagewise.store import atomic
from stagewise.store.plans import store_of
from stagewise.terminal import cause_of


@dataclass(frozen=True)
class Check:
    """One thing that training needs."""

    claim: str
    remedy: str


PROJECT = Check(
    "The nodes see the project and its results",
    "Put the project and results/ on a file system that all nodes have, under the same path.",
)
ENVIRONMENT = Check(
    "The nodes have the same Python environment, and can import your code",
    "Install the environment where all nodes see it under the same path, and activate it before you start Snakemake.",
)
LOCKS = Check(
    "File locks work across machines",
    "Keep results/ on a file system with locks: NFS without nolock or local_lock, Lustre with the mount option flock, "
    "GPFS, or BeeGFS with tuneUseGlobalFileLocks.",
)
GPUS = Check(
    "Each process has its GPU",
    "Check resources.gpus and the partition, and that torch is a CUDA build that matches the nodes' driver.",
)
COLLECTIVES = Check(
    "The processes can connect and all-reduce",
    "Export GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME with an interface that the nodes share, such as ib0, and ask "
    "whether a firewall blocks traffic between the nodes.",
)
REQUEUEING = Check(
    "The job can read its time limit, and may be requeued",
    "Keep slurm-requeue: true in the profile and --no-requeue out of slurm_extra, and check that squeue and scontrol "
    "work on the nodes. If the site forbids it, stages still resume in new jobs, but only while Snakemake runs.",
)
SUBMITTING = Check(
    "A job can submit another",
    "Ask whether sbatch may be called on the compute nodes. Without it, a stage keeps its smallest size, and goes on "
    "after its job's end only while Snakemake runs.",
)
RESIZING = Check(
    "The processes can start again on the nodes of several jobs",
    "Ask whether the site keeps different jobs from reaching each other. If so, write one number in resources.nodes.",
)
CHECKS = (PROJECT, ENVIRONMENT, LOCKS, GPUS, COLLECTIVES, REQUEUEING, SUBMITTING, RESIZING)


@dataclass(frozen=True)
class Finding:
    claim: str
    who: str
    problem: str | None = None


class Trial:
    """The folder of one test job, which holds a plan with one stage."""

    def __init__(self, plan_file: Path) -> None:
        self.plan_file = plan_file
        self.store = store_of(plan_file)
        self.folder = self.store.root
        self.lock = self.store.lock("doctor")  # held by the command
        self.packages = self.folder / "packages.json"  # the versions on the submitting machine
        self.output = self.folder / "ended"
        self.log = self.folder / "job.log"

    @contextmanager
    def trying(self, check: Check, who: str) -> Iterator[None]:
        """Context that records the check as passed, or as failed with the exception raised inside it."""
        self._note(Finding(check.claim, who, "it hung or was killed during this check"))
        try:
            yield
        except Exception as error:
            self._note(Finding(check.claim, who, str(error) if isinstance(error, StagewiseError) else cause_of(error)))
        else:
            self._note(Finding(check.claim, who))

    def _note(self, finding: Finding) -> None:
        atomic.write_text(self.folder / "findings" / f"{finding.claim}, {finding.who}", json.dumps(asdict(finding)))

    def findings(self) -> list[Finding]:
        atomic.refresh_listing(self.folder / "findings")
        return [Finding(**json.loads(file.read_bytes())) for file in sorted(self.folder.glob("findings/[!.]*"))]
