"""Checks that the training data is repeatable, the same on every rank, and unchanged since the checkpoint."""

import dataclasses
import logging
from collections.abc import Sequence

from stagewise.checkpoints.stage_entry import DataSignature
from stagewise.data.loading.repeatability import Sketch, are_alike
from stagewise.data.loading.streamed import StreamedBatches
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import DataPosition
from stagewise.errors import InexactResume, StagewiseError
from stagewise.store.validity import CurrentInputs
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state.attempt_context import AttemptContext

log = logging.getLogger(__name__)

_SAME_DATA = (
    "Every process must build all of the data in the same order, regardless of its rank and without a seed from the "
    "clock. Stagewise does the sharding."
)
_STREAMS_DIFFER = f"The processes read different samples from the training stream. {_SAME_DATA}"
_CHANGED = "The training data has changed since the checkpoint: {}."
_RESTORE = "Restore the data. If it is built at random, do not seed it from the clock or from os.urandom."


def _size_difference(before: DataSignature, now: DataSignature) -> str | None:
    if before["generation"] != now["generation"] or before["sizes"] == now["sizes"]:
        return None
    return f"{' and '.join(map(str, before['sizes']))} samples against {' and '.join(map(str, now['sizes']))}"


def _are_alike(sketches: Sequence[Sketch], others: Sequence[Sketch]) -> bool:
    return all(map(are_alike, sketches, others))


def _content_difference(before: DataSignature, now: DataSignature, *, on_same_machine: bool) -> str | None:
    """Describe a difference in contents. Across machines, allow for different rounding and paths."""
    pairs = zip(before["digests"], now["digests"], strict=False)
    differs = before["generation"] == now["generation"] and any(old != new for old, new in pairs)
    if differs and not on_same_machine and before.get("sketches") and now.get("sketches"):
        differs = not _are_alike(before["sketches"], now["sketches"])
    return "the samples' contents differ" if differs else None


def compare_processes(data: TrainingData, process_group: ProcessGroup) -> None:
    """Raise if the training data differs between ranks."""
    first, *others = process_group.gather(data.signature())
    for rank, signature in enumerate(others, 1):
        samples = _content_difference(first, signature, on_same_machine=rank < process_group.per_node)
        if difference := _size_difference(first, signature) or samples:
            raise StagewiseError(f"The processes have different training data: {difference}. {_SAME_DATA}")


def compare_streams(position: DataPosition, process_group: ProcessGroup) -> None:
    """Raise if the stream yields different samples on different ranks from this position."""
    if position.stream is not None and "sketches" in position.stream:  # stream shards differ between ranks
        first, *others = process_group.gather(position.stream["sketches"])
        if not all(len(other) == len(first) and _are_alike(first, other) for other in others):
            raise StagewiseError(_STREAMS_DIFFER)


def compare_streams_so_far(data: TrainingData, position: DataPosition, process_group: ProcessGroup) -> None:
    """Compare the streams before a checkpoint, as they can diverge at any step. Within a node, compare all steps."""
    if isinstance(data.batches, StreamedBatches) and process_group.size > 1:
        compare_streams(position, process_group)
        digests, per_node = process_group.gather(data.batches.digest), process_group.per_node
        if any(digest != digests[rank - rank % per_node] for rank, digest in enumerate(digests)):
            raise StagewiseError(_STREAMS_DIFFER)


def refuse_unrepeatable_data(context: AttemptContext) -> None:
    """Raise before the first step if the data is not repeatable, rather than when a resume needs it."""
    loop = context.loop
    own = None if context.folder.made_from.inexact else loop.data.why_unrepeatable(loop.position)
    if problem := next(filter(None, context.process_group.gather(own)), None):
        raise InexactResume(problem)


def refuse_diverged_stream(context: AttemptContext) -> None:
    _refuse_unless_kept(
        context,
        "The training stream continues with different samples than expected, so some may repeat and others be missed.",
        "Make it yield the same samples in the same order each time, and change it in hooks only between epochs.",
    )


def refuse_short_shard(context: AttemptContext, shard: int) -> None:
    _refuse_unless_kept(
        context,
        f"Shard {shard} of the training stream has run out before others, so its samples would come more often.",
        "Give the shards equally many samples, within 1%, or remove loader.stream_shards.",
    )


def _refuse_unless_kept(context: AttemptContext, problem: str, remedy: str) -> None:
    if not (context.folder.made_from.inexact or _continues_after_edit(context)):
        raise InexactResume(f"{problem} {remedy}")
    log.warning("%s The stage was kept, and continues.", problem)


def _continues_after_edit(context: AttemptContext) -> bool:
    """Whether the checkpoint was made from different code or data, which is possible only after `stagewise keep`."""
    folder, stage, start_point = context.folder, context.stage, context.start_point
    if stage.parent and not start_point.is_resume:
        folder = folder.store.folder(stage.parent)
    span = folder.made_from.span_of(start_point.step)
    return span is not None and bool(CurrentInputs.of_job(folder.store, stage).edits(span))


def position_to_resume_at(context: AttemptContext) -> DataPosition:
    """Return the checkpoint's position. Raise if the data has changed, unless the user has kept the stage."""
    data, position, saved = context.loop.data, context.start_point.position, context.start_point.saved
    if saved.batch_size != data.unramped_layout.batch_size:
        problem = f"The loader's batch size was {saved.batch_size}, and is {data.unramped_layout.batch_size} now."
        _refuse_unless_kept(context, problem, "Give the DataLoader its earlier batch size.")
        return position.for_batch_size(saved.batch_size, data.unramped_layout.batch_size)
    sizes = samples = None
    if saved.evidence is not None:
        sizes = _size_difference(saved.evidence, data.signature())
        samples = _content_difference(saved.evidence, data.signature(), on_same_machine=False)
    elif position.stream is None and position.step >= (data.steps_per_epoch or 1):
        sizes = "it has shrunk"
    if sizes or samples:
        _refuse_unless_kept(context, _CHANGED.format(sizes or samples), _RESTORE)
    return _start_of_epoch(position) if sizes else position


def position_after_handoff(context: AttemptContext) -> DataPosition:
    """Return the position to continue at. Only sizes are compared, as a later stage may collate differently."""
    position, signature = context.start_point.position, context.start_point.saved.evidence
    if signature is None or not (sizes := _size_difference(signature, context.loop.data.signature())):
        return position
    log.warning("%s", _CHANGED.format(sizes))
    return _start_of_epoch(position)


def _start_of_epoch(position: DataPosition) -> DataPosition:
    """Return the position to use after the data's size has changed. A stream keeps its position."""
    if position.step == 0 or position.stream is not None:
        return position
    log.warning("The epoch starts again.")
    return dataclasses.replace(position, step=0, samples=0)
