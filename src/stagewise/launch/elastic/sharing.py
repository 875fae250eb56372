"""Lets a stage that has grown give nodes back, when another stage of the same store waits for them."""

import time
from collections.abc import Sequence

from stagewise.launch.elastic import sizing
from stagewise.launch.elastic.member import Member
from stagewise.runtime import slurm
from stagewise.store.job_groups import Allocation, JobGroup

_LEAST_PATIENCE_SECONDS = 15
_SECONDS_BETWEEN_QUESTIONS = 600  # to Slurm, about the same request
_SECONDS_HELD_BACK = 600
_WAITS_FOR_NODES = ("Resources", "Priority", "None", "Nodes required", "QOSMax", "QOSGrp", "AssocMax", "AssocGrp")


class Sharing:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.counts = member.job.stage.settings.node_counts
        self.asked_at: dict[str, float] = {}  # by request
        self.given_to: dict[str, float] = {}  # likewise

    def _others(self) -> list[JobGroup]:
        return [group for group in JobGroup.all_open(self.member.job.store) if group != self.member.group]

    def holds_back(self) -> bool:
        """Whether to ask for no nodes, because those that were given back have not been taken yet."""
        recent = {number for number, at in self.given_to.items() if time.time() - at < _SECONDS_HELD_BACK}
        return bool(recent) and any(one.number in recent for other in self._others() for one in other.waiting())

    def jobs_to_keep(self, jobs: Sequence[Allocation], pause: float) -> list[Allocation] | None:
        """The jobs to go on with, or None to keep all. Each request of another stage gets nodes only once."""
        now, patience = time.time(), max(_LEAST_PATIENCE_SECONDS, 2 * pause)
        for other in self._others() if len(jobs) > 1 else ():
            has = sizing.size_of(other.staying())
            for request in other.waiting():
                is_due = now - request.submitted > patience and not (has and request.after)
                is_new = now - self.asked_at.get(request.number, 0) > _SECONDS_BETWEEN_QUESTIONS
                kept = sizing.jobs_to_keep(jobs, self.counts, other_has=has, other_needs=request.size)
                if is_due and is_new and kept and request.number not in self.given_to:
                    self.asked_at[request.number] = now
                    if self._waits_for_our_nodes(request.number):
                        self.given_to[request.number] = now
                        return kept
        return None

    def _waits_for_our_nodes(self, number: str) -> bool:
        try:
            queue = slurm.queue()
        except slurm.SlurmError:
            return False
        theirs, ours = queue.get(number), queue.get(self.member.number)
        if theirs is None or ours is None or ours.partition not in theirs.partition.split(","):
            return False
        return theirs.state == "PENDING" and theirs.reason.startswith(_WAITS_FOR_NODES)
