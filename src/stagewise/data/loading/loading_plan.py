"""What decides a stage's batches, beside the data and the position in it."""

from collections.abc import Callable
from dataclasses import dataclass

from stagewise.data.past_data import Uses
from stagewise.data.position import BatchLayout
from stagewise.data.ramped_data import DataSchedule


@dataclass(frozen=True)
class LoadingPlan:
    key: int
    schedule: DataSchedule
    layouts: Callable[[int], BatchLayout]  # by turn
    uses: list[Uses]  # for each member of a Mix, where it continues from

    @property
    def division_key(self) -> int:
        """The key with which streams are divided. One that continues must get the same shards as before."""
        sharded = [past for uses in self.uses for past, _ in uses if past.shards]
        return max(sharded, key=lambda past: past.position.origin).division_key if sharded else self.key
