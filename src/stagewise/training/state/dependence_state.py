"""What the checks have found the result to depend on, beside its config, code and data."""

from stagewise.provenance.made_from import Division
from stagewise.training.state.context import StateContext


class DependenceState:
    """It holds for the whole stage, and so through a resume."""

    def __init__(self, context: StateContext) -> None:
        self.context = context
        self.division: Division | None = None
        self.on_validation = False

    @property
    def is_settled(self) -> bool:
        """Whether it depends on all of the division, so that no check can add to that."""
        return self.division is not None and self.division.processes is not None

    def depend_on_division(self, reason: str, on_processes: bool) -> bool:
        """Returns whether that is news."""
        layout, is_prebatched = self.context.loop.data.layout, self.context.loop.data.source.parts[0].prebatched
        if self.is_settled or (not on_processes and (self.division or is_prebatched)):
            return False
        self.division = Division(
            reason=reason,
            batch_size=layout.batch_size,
            micro_batch_size=None if is_prebatched else layout.micro_batch_size,
            processes=layout.processes if on_processes else None,
        )
        return True
