"""The check of a validation during training: it leaves the training state as it found it.

What its batches change of that state is put back. What remains changed is the doing of hooks, and so is meant; if
training can see it, the result depends on the validation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from stagewise.training.checks.extra_passes import training_objects
from stagewise.training.lightning.evaluation_loop import around_batches
from stagewise.training.lightning.internals import user_objects
from stagewise.training.state.parts import StateContext
from stagewise.user_state.generators import is_generator
from stagewise.user_state.owners import CALLBACK, Search, as_owners, members
from stagewise.user_state.snapshot import Change, Snapshot
from stagewise.user_state.user_code import NamedCode, is_users, methods_of, names_in

SEARCH = Search(leave_out=lambda value: isinstance(value, Metric | MetricCollection))
_OUTSIDE_TRAINING = ("validation", "test", "predict", "checkpoint", "state_dict", "__init__", "fit_", "train_start")


class ValidationCheck:
    """All processes call this."""

    def __init__(self, context: StateContext) -> None:
        self.context = context
        self.changed_by_steps: set[Change] = set()  # by the one before the validation, which a resume repeats too

    def _snapshot(self, *, weights: bool = True) -> Snapshot:
        return Snapshot(training_objects(self.context.trainer, with_data=False), SEARCH, weights=weights)

    @contextmanager
    def around_step(self) -> Iterator[None]:
        before = self._snapshot(weights=False)
        yield
        self.changed_by_steps = set(before.changes(with_graphs=True))

    @contextmanager
    def around_validation(self, remaining: list[str]) -> Iterator[None]:
        """`remaining` gets what stays changed where training can see it."""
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
            before.restore(only=set(changes).difference(after.changes()))  # the hooks at its end have the last word
        remaining += [whole.describe(change) for change in whole.changes() if self._is_seen_by_training(whole, change)]
        remaining += map(whole.describe, whole.iterators(with_files=False))  # which may have moved
        if trainer.should_stop != should_stop:
            remaining.append("trainer.should_stop")

    def _is_training_state(self, snapshot: Snapshot, change: Change) -> bool:
        if change.path.startswith(CALLBACK):
            return False
        holds_generator = any(is_generator(member) for _, member in members("", snapshot.value_of(change)))
        return snapshot.is_tensor_of_module(change) or holds_generator or change in self.changed_by_steps

    def _is_seen_by_training(self, snapshot: Snapshot, change: Change) -> bool:
        """False where only the code for validation names the attribute, as with a best score so far."""
        root_path, *way = change.path.split("/")
        root, name = snapshot.owners.get(root_path), (*way, change.name)[0]
        if snapshot.is_tensor_of_module(change) or root_path == "optimizers":
            return True
        if root_path.startswith(CALLBACK):
            functions: Any = [method for method in methods_of(type(root)) if method.__name__.startswith("on_")]
        elif isinstance(root, nn.Module) and not is_users(type(root)):
            return True
        else:
            code = NamedCode(in_data=False)
            SEARCH.owners(as_owners(user_objects(self.context.trainer), SEARCH), code)
            functions = code.functions
        in_training = (one for one in functions if not any(word in one.__name__ for word in _OUTSIDE_TRAINING))
        return any(name in names_in(function) for function in in_training)
