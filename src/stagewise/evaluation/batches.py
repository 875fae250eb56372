"""The batches that a trained model takes outside Lightning's loops, and the tensors in its outputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from stagewise.config.schema.value_types import Split
from stagewise.evaluation.restoring import RestoredStage
from stagewise.nested import children
from stagewise.training.lightning.internals import apply_batch_hooks, batch_hooks_of
from stagewise.training.validation import build_evaluation_data


def batches_of(restored: RestoredStage, split: Split, provider: Any, limit: int | None) -> Iterator[Any]:
    """The split's batches as a step gets them."""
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
    """What the model takes of a batch, and its target if it has one."""
    if isinstance(batch, list | tuple):
        return batch[0], batch[1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name != "labels"}, batch.get("labels")
    return batch, None


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors within an output, such as `logits` or `output/0`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in children(value):
            yield from named_tensors(item, key if isinstance(key, str) and name == "output" else f"{name}/{key}")
    elif hasattr(value, "shape"):
        yield name, value
