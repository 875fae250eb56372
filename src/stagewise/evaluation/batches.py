"""The batches that a trained model takes outside Lightning's loops, and the tensors in its outputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.config.values import Split
from stagewise.evaluation.restoring import RestoredStage
from stagewise.training.trainers import through_batch_hooks
from stagewise.training.validating import batch_hooks_of, evaluation_sets


def batches_of(restored: RestoredStage, split: Split, holder: Any, limit: int | None) -> Iterator[Any]:
    """As a step gets them."""
    sets = evaluation_sets(holder, restored.stage.settings, split, restored.team, limit)
    for set_index, data in enumerate(sets.values()):
        try:
            for batch in data:
                with batch_hooks_of(holder, restored.trainer):
                    prepared = through_batch_hooks(restored.trainer, batch, set_index)
                yield prepared
        finally:
            data.close()


def inputs_and_target(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name != "labels"}, batch.get("labels")
    return batch, None


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors within an output, such as `logits` or `output/0`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, key if isinstance(key, str) and name == "output" else f"{name}/{key}")
    elif hasattr(value, "shape"):
        yield name, value
