"""Weights that `on_train_end` changes are the result's, as they are under a plain Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager

from stagewise.errors import StagewiseError, some_of
from stagewise.training.lightning.internals import overridden_anywhere
from stagewise.training.state.checkpointer import Checkpointer
from stagewise.user_state.snapshot import Snapshot


@contextmanager
def taking_final_weights(checkpointer: Checkpointer) -> Iterator[None]:
    """Around that hook, after the last save. A step of a stage is no end, and so stays as it is."""
    context = checkpointer.context
    if not overridden_anywhere(context.trainer, "on_train_end") or context.loop.step == context.stage.stops_at:
        yield
        return
    snapshot = Snapshot({"": context.module}, weights=True)
    yield
    keys = [".".join(change).lstrip(".") for change in snapshot.changes() if snapshot.is_tensor_of_module(change)]
    state = context.module.state_dict() if keys else {}
    changed = {key: state[key] for key in keys if key in state}
    if changed and context.stage.settings.is_sharded and context.process_group.size > 1:
        raise StagewiseError(
            f"on_train_end changes {some_of(changed, 3)}, which under fsdp cannot get into the result. "
            "Change what is saved in on_save_checkpoint, or use trainer.strategy: zero."
        )
    if changed:
        checkpointer.take_final_weights(changed)
