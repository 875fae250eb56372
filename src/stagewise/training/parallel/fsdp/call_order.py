"""Checks that all ranks run the same blocks. Otherwise they would gather shards of different blocks' weights."""

from datetime import timedelta

from stagewise.errors import StagewiseError
from stagewise.training.parallel.process_group import ProcessGroup

PATIENCE = timedelta(minutes=1)
"""How long a rank whose pass differs from the previous one waits for the other ranks to report a difference too."""
_END = "nothing more"


class BlockMismatch(StagewiseError):
    """The ranks' forward passes have called different blocks."""


class CallOrder:
    """Compares the ranks' calls. A pass that calls the same blocks as the previous one needs no communication."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group
        self.with_timeout = process_group.with_own_channel(PATIENCE)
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
            others = set((self.with_timeout if self.expected else self.process_group).gather(name)) - {name}
        except RuntimeError as error:
            if not self.expected or "Timed out" not in str(error):
                raise
            others = {"the previous pass's blocks"}
        if others:
            raise BlockMismatch(
                f"Under fsdp, all processes must run the same blocks in the same order, but one runs {name} where "
                f"another runs {min(others)}. Under trainer.shard, list only modules that every forward pass runs."
            )

    def end(self) -> list[str]:
        """End the pass, and return its calls."""
        self.note(_END)
        return self.calls
