"""Whether the training data is the same in every process, and the same as at the checkpoint."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import DataPosition
from stagewise.errors import StagewiseError
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.state.start_point import StartPoint

log = logging.getLogger(__name__)

Evidence = Mapping[str, Any]  # from TrainingData.evidence
_SAME_DATA = "Each must build all of it, whatever its rank: Stagewise takes each one's share."


def _other_sizes(before: Evidence, now: Evidence) -> str | None:
    if before["generation"] != now["generation"] or before["sizes"] == now["sizes"]:
        return None
    return f"{' and '.join(map(str, before['sizes']))} samples against {' and '.join(map(str, now['sizes']))}"


def _other_samples(before: Evidence, now: Evidence) -> str | None:
    pairs = zip(before["digests"], now["digests"], strict=False)
    differs = before["generation"] == now["generation"] and any(old != new for old, new in pairs)
    return "other samples in the same places" if differs else None


def compare_processes(data: TrainingData, process_group: ProcessGroup) -> None:
    first, *others = process_group.gather(data.evidence())
    for rank, evidence in enumerate(others, 1):
        sizes, samples = _other_sizes(first, evidence), _other_samples(first, evidence)
        if sizes or (samples and rank < process_group.per_node):
            raise StagewiseError(f"The processes have different training data: {sizes or samples}. {_SAME_DATA}")
        if samples:  # another machine may also round otherwise, or have other paths
            log.warning("The nodes may have different training data: %s. %s", samples, _SAME_DATA)
            return


def compare_streams(position: DataPosition, process_group: ProcessGroup) -> None:
    """After a process's first step in a stream."""
    if position.stream is not None:
        first, *others = process_group.gather(position.stream["following"])
        if any(other != first for other in others):
            log.warning("The processes read different samples from the training stream. %s", _SAME_DATA)


def place_to_go_on_from(start_point: StartPoint, data: TrainingData) -> DataPosition:
    """For data that the config says is the checkpoint's. If its size has changed, the epoch starts again."""
    position, saved, is_resume = start_point.position, start_point.saved, start_point.kind == "resume"
    if is_resume and saved["batch_size"] != data.layout.batch_size:
        log.warning("The loader's batch size was %d, and is %d now.", saved["batch_size"], data.layout.batch_size)
        return position.for_batch_size(saved["batch_size"], data.layout.batch_size)
    if "evidence" in saved:
        sizes = _other_sizes(saved["evidence"], data.evidence())
        # A later stage may rightly make other samples of the same data, as with another collate function.
        samples = _other_samples(saved["evidence"], data.evidence()) if is_resume else None
    else:  # the first release recorded none
        is_past_end = is_resume and position.stream is None and position.step >= (data.steps_per_epoch or 1)
        sizes, samples = "it has shrunk" if is_past_end else None, None
    restarts = bool(sizes and position.step and position.stream is None)
    if sizes or samples:
        log.warning(
            "The training data has changed since the checkpoint: %s. So the result is not that of an uninterrupted "
            "run.%s To train anew when data changes, list it under `track`.",
            *(sizes or samples, " The epoch starts again." if restarts else ""),
        )
    return dataclasses.replace(position, step=0) if restarts else position
