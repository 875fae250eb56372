"""Decides which of a stage's jobs train, whether more nodes would pay, and when to give some to another stage."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagewise.store.attempts import Attempt
from stagewise.store.job_groups import Allocation

_PAUSES_TO_REPAY = 2  # one to grow, and one if the nodes are taken away again
_STEPS_OF_A_PAUSE = 3  # the step under way, and two for the check of the resume
_FIRST_BACKOFF_PAUSES = 4
_SECONDS_TO_TIME = 10  # the first steps are slower


def size_of(jobs: Sequence[Allocation]) -> int:
    return sum(len(job.nodes) for job in jobs)


def _subsets(jobs: Sequence[Allocation], counts: Sequence[int]) -> Iterator[list[Allocation]]:
    """Yield, for each usable count that some of the jobs add up to, the subset that takes the earliest of them."""
    by_size: dict[int, list[Allocation]] = {0: []}
    for job in jobs:
        for size, subset in list(by_size.items()):
            by_size.setdefault(size + len(job.nodes), [*subset, job])
    return (by_size[count] for count in counts if count in by_size)


def largest_usable(jobs: Sequence[Allocation], counts: Sequence[int]) -> list[Allocation]:
    return max(_subsets(jobs, counts), key=size_of, default=[])


def next_count(size: int, counts: Sequence[int]) -> int | None:
    return next((count for count in counts if count > size), None)


def jobs_to_keep(
    jobs: Sequence[Allocation], counts: Sequence[int], *, other_has: int, other_needs: int
) -> list[Allocation] | None:
    """The jobs to go on with so that another stage gets nodes, or None if that would be no fairer."""
    for subset in sorted(_subsets(jobs, counts), key=size_of, reverse=True):
        freed = size_of(jobs) - size_of(subset)
        if freed >= other_needs and (not other_has or size_of(subset) >= other_has + other_needs):
            return subset
    smallest = min(_subsets(jobs, counts), key=size_of, default=[])
    # A stage that has not started may get the rest from other stages.
    return smallest if not other_has and 0 < size_of(smallest) < size_of(jobs) else None


@dataclass(frozen=True)
class History:
    """What a stage's attempts have shown of its speed. Only those that have timed their steps count."""

    attempts: Sequence[Attempt]

    @property
    def _timed(self) -> list[Attempt]:
        return [one for one in self.attempts if one.nodes and one.speed]

    def speed(self, size: int) -> float:
        """The steps a second: as last measured on so many nodes, or else in proportion to them."""
        settled = [
            one for one in self._timed if (one.last_step_after or 0) - (one.first_step_after or 0) >= _SECONDS_TO_TIME
        ]
        nearest = min(reversed(settled or self._timed[-1:]), key=lambda one: abs((one.nodes or 0) - size))
        return (nearest.speed or 0) * size / (nearest.nodes or 1)

    @property
    def pause(self) -> float:
        """The seconds that a change of size takes: to stop, to save and to start."""
        if not self._timed:
            return 0
        last = self._timed[-1]
        ended = [one for one in self._timed if one is not self.attempts[-1]]
        saving = ended[-1].seconds - (ended[-1].last_step_after or 0) if ended else 0
        return (last.first_step_after or 0) + saving + _STEPS_OF_A_PAUSE / (last.speed or math.inf)

    def growth_pays(self, size: int, larger: int, *, now: float, deadline: float) -> bool:
        """Whether the time saved before the stage's end, or before `deadline`, is worth the pause."""
        if not self._timed:
            return True
        last = self._timed[-1]
        left = (last.end - (last.step or 0)) / self.speed(size) if last.end else math.inf
        saved = min(left, deadline - now) * (1 - self.speed(size) / self.speed(larger))
        return saved > _PAUSES_TO_REPAY * self.pause and now >= self._end_of_backoff()

    def _end_of_backoff(self) -> float:
        """If added nodes were lost again before they had paid, wait; twice as long each time in a row."""
        sized = [one for one in self.attempts if one.nodes and one.began]
        failures, lost_at = 0, 0.0
        for before, grown, after in zip(sized, sized[1:], sized[2:], strict=False):
            low, high = before.nodes or 0, grown.nodes or 0
            if low < high > (after.nodes or 0):
                saved = (grown.seconds - (grown.first_step_after or grown.seconds)) * (high / low - 1)
                failures = 0 if saved > _PAUSES_TO_REPAY * self.pause else failures + 1
                lost_at = after.began or 0
        return lost_at + _FIRST_BACKOFF_PAUSES * self.pause * 2 ** min(failures - 1, 8) if failures else 0
