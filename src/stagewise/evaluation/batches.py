"""Provides batches for a trained model outside Lightning's loops, and names the tensors in its outputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.config.schema.value_types import Split
from stagewise.evaluation.restoring import RestoredStage
from stagewise.nested import children
from stagewise.training.lightning.internals import apply_batch_hooks, batch_hooks_of
from stagewise.training.validation import build_evaluation_data


def batches_of(restored: RestoredStage, split: Split, provider: Any, limit: int | None) -> Iterator[Any]:
    """Yield the split's batches as a step gets them, after the batch hooks."""
    sets = build_evaluation_data(provider, restored.stage.settings, split, restored.process_group, limit)
    for set_index, data in enumerate(sets.values()):
        try:
            for batch in data:
                with batch_hooks_of(provider, restored.trainer):
                    prepared = apply_batch_hooks(restored.trainer, batch, set_index)
                yield prepared
        finally:
            data.close()


def inputs_and_target(batch: Any) -> tuple[Any, Any]:
    """Split a batch into the model's inputs and the target, which may be None."""
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name != "labels"}, batch.get("labels")
    return batch, None


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in an output, with names such as `logits` or `output/0`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in children(value):
            yield from named_tensors(item, key if isinstance(key, str) and name == "output" else f"{name}/{key}")
    elif hasattr(value, "shape"):
        yield name, value
