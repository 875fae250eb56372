"""Sees to it that all processes run the same blocks. Otherwise each would get shares of another block's weights."""

from datetime import timedelta

from stagewise.errors import StagewiseError
from stagewise.training.parallel.process_group import ProcessGroup

PATIENCE = timedelta(minutes=1)
"""How long a process whose pass departs from the one before waits for the others to do so too."""
_END = "nothing more"


class OtherBlocks(StagewiseError):
    """The processes' forward passes have gone separate ways."""


class CallOrder:
    """A pass that calls the blocks as the one before did costs no exchange."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group
        self.impatient = process_group.with_own_channel(PATIENCE)
        self.expected: list[str] = []
        self.calls: list[str] = []
        self.compares = False

    def begin(self, expected: list[str]) -> None:
        """Begin a pass. With nothing `expected`, each call is compared."""
        self.expected, self.calls, self.compares = expected, [], not expected

    def note(self, name: str) -> None:
        self.compares = self.compares or self.expected[len(self.calls)] != name
        self.calls.append(name)
        if not self.compares:
            return
        try:
            others = set((self.impatient if self.expected else self.process_group).gather(name)) - {name}
        except RuntimeError as error:
            if not self.expected or "Timed out" not in str(error):
                raise
            others = {"what the pass before did"}
        if others:
            raise OtherBlocks(
                f"Under fsdp, all processes must run the same blocks in the same order, but one runs {name} where "
                f"another runs {min(others)}. Under trainer.shard, list only modules that every forward pass runs."
            )

    def end(self) -> list[str]:
        """Returns the pass's calls."""
        self.note(_END)
        return self.calls
