"""Whether the training data is the same in every process, and the same as at the checkpoint."""

import dataclasses
import logging

from stagewise.checkpoints.stage_entry import DataSignature
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import DataPosition
from stagewise.errors import StagewiseError
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state.start_point import StartPoint

log = logging.getLogger(__name__)

_SAME_DATA = "Each must build all of it, whatever its rank and with a fixed seed: Stagewise takes each one's share."


def _other_sizes(before: DataSignature, now: DataSignature) -> str | None:
    if before["generation"] != now["generation"] or before["sizes"] == now["sizes"]:
        return None
    return f"{' and '.join(map(str, before['sizes']))} samples against {' and '.join(map(str, now['sizes']))}"


def _other_samples(before: DataSignature, now: DataSignature) -> str | None:
    pairs = zip(before["digests"], now["digests"], strict=False)
    differs = before["generation"] == now["generation"] and any(old != new for old, new in pairs)
    return "other samples in the same places" if differs else None


def compare_processes(data: TrainingData, process_group: ProcessGroup) -> None:
    """Refuse training data that differs between the processes of a node, and warn if it does between nodes."""
    first, *others = process_group.gather(data.signature())
    for rank, signature in enumerate(others, 1):
        sizes, samples = _other_sizes(first, signature), _other_samples(first, signature)
        if sizes or (samples and rank < process_group.per_node):
            raise StagewiseError(f"The processes have different training data: {sizes or samples}. {_SAME_DATA}")
        if samples:  # another machine may also round otherwise, or have other paths
            log.warning("The nodes may have different training data: %s. %s", samples, _SAME_DATA)
            return


def compare_streams(position: DataPosition, process_group: ProcessGroup) -> None:
    """Warn if the processes have read different samples from a stream in their first step."""
    if position.stream is not None and "following" in position.stream:  # of shards, each reads others
        first, *others = process_group.gather(position.stream["following"])
        if any(other != first for other in others):
            log.warning("The processes read different samples from the training stream. %s", _SAME_DATA)


def position_to_go_on_from(start_point: StartPoint, data: TrainingData) -> DataPosition:
    """Where to go on in data that the config says is the checkpoint's. If its size has changed, the epoch restarts."""
    position, saved = start_point.position, start_point.saved
    if start_point.is_resume and saved.batch_size != data.layout.batch_size:
        log.warning("The loader's batch size was %d, and is %d now.", saved.batch_size, data.layout.batch_size)
        return position.for_batch_size(saved.batch_size, data.layout.batch_size)
    sizes = samples = None
    if saved.evidence is not None:
        sizes = _other_sizes(saved.evidence, data.signature())
        # A later stage may rightly make other samples of the same data, as with another collate function.
        if start_point.is_resume:
            samples = _other_samples(saved.evidence, data.signature())
    elif start_point.is_resume and position.stream is None and position.step >= (data.steps_per_epoch or 1):
        sizes = "it has shrunk"  # all that shows in a checkpoint of the first release
    restarts = sizes is not None and position.step > 0 and position.stream is None
    if sizes or samples:
        log.warning(
            "The training data has changed since the checkpoint: %s. So the result is not that of an uninterrupted "
            "run.%s",
            sizes or samples,
            " The epoch starts again." if restarts else "",
        )
    return dataclasses.replace(position, step=0) if restarts else position
