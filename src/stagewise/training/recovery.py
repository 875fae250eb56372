"""Handles a bad loss: records a rollback, or fails the stage if it has reached `recovery.limit`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from stagewise.errors import Diverged, some_of
from stagewise.plan.rollbacks import Rollback, RollbackHistory
from stagewise.plan.stages import Stage
from stagewise.store import atomic
from stagewise.store.folders import PROBE, StageFolder
from stagewise.training.control.interruptions import RolledBack
from stagewise.training.control.loss_watch import REMEDY, BadLoss
from stagewise.training.state.attempt_context import AttemptContext
from stagewise.training.state.rollback_history import record_history

log = logging.getLogger(__name__)

_SAMPLES_IN_MESSAGE = 64


@contextmanager
def noting_divergence(folder: StageFolder, stage: Stage) -> Iterator[None]:
    """Context that tells the launcher if a stage of a search has diverged, and did not fail for another cause."""
    try:
        yield
    except Diverged as error:
        if stage.may_diverge and stage.stops_at is None:
            cause = str(error).removesuffix(f" {REMEDY}")  # a search expects this, and needs no remedy
            atomic.write_text(folder.divergence_notice, cause)
            raise Diverged(cause) from None
        raise


def roll_back(context: AttemptContext, bad: BadLoss, highest: float) -> NoReturn:
    """Record the rollback and raise RolledBack. All ranks call this, after any checkpoint write has finished."""
    recovery, start_point = context.stage.settings.recovery, context.start_point
    assert recovery is not None
    earlier = start_point.rollbacks
    earliest = earlier[-1].at if earlier else start_point.stage_start
    rollback = Rollback.of(recovery, bad.step, bad.loss, bad.deviations, highest, earliest)
    if len(earlier) >= recovery.limit:
        _give_up(context, bad, rollback)
    if context.process_group.rank == 0:
        if rollback.at == start_point.stage_start:  # the probe's inputs came from a step that is now skipped
            (context.folder.path / PROBE).unlink(missing_ok=True)
        record_history(context.folder, RollbackHistory(rollbacks=[*earlier, rollback]))
    log.warning("Rollback %d of at most %d: the stage %s.", len(earlier) + 1, recovery.limit, rollback)
    raise RolledBack


def _give_up(context: AttemptContext, bad: BadLoss, rollback: Rollback) -> NoReturn:
    stage = context.stage
    by_dataset = context.loop.data.indices_at(bad.position, bad.step - 1)
    if context.process_group.rank == 0:
        context.folder.update(bad_samples=by_dataset)
    context.process_group.barrier()
    samples = "Its samples come from a stream, and have no index."
    if by_dataset:
        listed = "; ".join(some_of(indices, _SAMPLES_IN_MESSAGE) for indices in by_dataset)
        samples = f"Its samples, of epoch {bad.position.epoch}, have the indices {listed}."
    raise Diverged(
        f"After {len(context.start_point.rollbacks)} rollback(s), {rollback.cause}. {samples} "
        f"Check the data, lower the learning rate, or raise {stage.where('recovery', 'limit')}."
    )
