"""Checks that a validation during training leaves the training state unchanged.

Changes that its batches make to that state are undone. Changes by hooks are deliberate and are kept; if training can
read them, the result depends on validation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from stagewise.training.checks.extra_passes import training_objects
from stagewise.training.checks.mentions import Mentions
from stagewise.training.lightning.evaluation_loop import around_batches
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.user_state.generators import is_generator
from stagewise.user_state.owners import CALLBACK, Search, members
from stagewise.user_state.snapshot import Change, Snapshot
from stagewise.user_state.user_code import is_users, methods_of, names_in

SEARCH = Search(leave_out=lambda value: isinstance(value, Metric | MetricCollection))


class ValidationCheck:
    """All processes call this."""

    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.changed_by_steps: set[Change] = set()  # by the step before the validation, which a resume repeats too

    def _snapshot(self, *, weights: bool = True) -> Snapshot:
        return Snapshot(training_objects(self.context.trainer, with_data=False), SEARCH, weights=weights)

    @contextmanager
    def around_step(self) -> Iterator[None]:
        before = self._snapshot(weights=False)
        yield
        self.changed_by_steps = set(before.changes(with_graphs=True))

    @contextmanager
    def around_validation(self, remaining: list[str]) -> Iterator[None]:
        """Context around a validation. It adds the lasting changes that training can read to `remaining`."""
        trainer, whole = self.context.trainer, self._snapshot()
        should_stop = trainer.should_stop
        observed: list[tuple[Snapshot, list[Change], Snapshot]] = []

        @contextmanager
        def observing() -> Iterator[None]:
            before = self._snapshot()
            yield
            if changes := [one for one in before.changes() if self._is_training_state(before, one)]:
                observed.append((before, changes, self._snapshot()))

        with around_batches(trainer, observing):
            yield
        for before, changes, after in observed:
            before.restore(only=set(changes).difference(after.changes()))  # keep what the end hooks have set
        remaining += [whole.describe(change) for change in whole.changes() if self._is_seen_by_training(whole, change)]
        remaining += map(whole.describe, whole.iterators(with_files=False))  # which may have moved
        if trainer.should_stop != should_stop:
            remaining.append("trainer.should_stop")

    @cached_property
    def _mentions(self) -> Mentions:
        return Mentions(self.context.trainer)

    def _is_training_state(self, snapshot: Snapshot, change: Change) -> bool:
        """Whether to undo the change. Not if validation code makes it on purpose, or an epoch hook may read it."""
        root, name = _root_and_name(snapshot, change)
        is_in_library = isinstance(root, nn.Module) and not is_users(type(root))
        if change.path.startswith(CALLBACK) or (not is_in_library and self._mentions.at_epochs(name)):
            return False
        if any(is_generator(member) for _, member in members("", snapshot.value_of(change))):
            return True
        is_deliberate = not is_in_library and self._mentions.in_validation(name)
        return not is_deliberate and (snapshot.is_tensor_of_module(change) or change in self.changed_by_steps)

    def _is_seen_by_training(self, snapshot: Snapshot, change: Change) -> bool:
        """Whether training can read the change. Not if only validation code refers to it, as with a best score."""
        root, name = _root_and_name(snapshot, change)
        if snapshot.is_tensor_of_module(change) or change.path.startswith("optimizers"):
            return True
        if change.path.startswith(CALLBACK):
            hooks = [
                method
                for method in methods_of(type(root))
                if method.__name__.startswith(("on_train", "on_before", "on_after"))
            ]
            return any(name in names_in(hook) for hook in hooks if hook.__name__ != "on_train_start")
        return (isinstance(root, nn.Module) and not is_users(type(root))) or self._mentions.in_training(name)


def _root_and_name(snapshot: Snapshot, change: Change) -> tuple[Any, str]:
    """Return the module, callback or class through which the change is reached, and the attribute that leads there."""
    root_path, *way = change.path.split("/")
    return snapshot.owners.get(root_path), (*way, change.name)[0]
