"""The batches that a trained model takes outside Lightning's loops, and the tensors in its outputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.config.schema.value_types import Split
from stagewise.evaluation.restoring import RestoredStage
from stagewise.training.lightning.evaluation_loop import batch_hooks_of, evaluation_sets
from stagewise.training.lightning.stage_trainer import apply_batch_hooks


def batches_of(restored: RestoredStage, split: Split, provider: Any, limit: int | None) -> Iterator[Any]:
    """As a step gets them."""
    sets = evaluation_sets(provider, restored.stage.settings, split, restored.process_group, limit)
    for set_index, data in enumerate(sets.values()):
        try:
            for batch in data:
                with batch_hooks_of(provider, restored.trainer):
                    prepared = apply_batch_hooks(restored.trainer, batch, set_index)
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
