"""The order of a sampler that changes as it is run through, by counting its epochs or by shuffling a list in place."""

from typing import Any

from stagewise.data.loading.trials import run_in_fork
from stagewise.data.orders import Sampled
from stagewise.errors import StagewiseError

_TIMEOUT_SECONDS = 3600


class StatefulSampled(Sampled):
    """Runs the sampler through once for each epoch that is over, also for those before a resume.

    The current epoch's order may be asked for more than once, so a child process lists it.
    """

    def __init__(self, order: Sampled, key: int, first_epoch: int) -> None:
        super().__init__(order.sampler)
        self.generators = order.generators
        self.key = key
        self.next_epoch = first_epoch

    def catch_up(self, epoch: int) -> None:
        while self.next_epoch < epoch:
            super().run_through(self.key, self.next_epoch)
            self.next_epoch += 1

    def run_through(self, key: int, epoch: int) -> list[Any]:
        self.catch_up(epoch)
        indices = run_in_fork(lambda: Sampled.run_through(self, key, epoch), _TIMEOUT_SECONDS)
        if indices is None:
            raise StagewiseError(
                f"{type(self.sampler).__name__} changes as it is run through, and has failed in a child process in "
                f"epoch {epoch}. Let it take the epoch from set_epoch(epoch), and keep nothing else between epochs."
            )
        return indices
