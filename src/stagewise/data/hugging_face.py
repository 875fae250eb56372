"""Inspects objects of the `datasets` library without importing it.

A `datasets` stream is a chain of iterables, called links here, each of which reads from the next.
"""

import copy
import sys
from typing import Any


def _is_instance(value: Any, class_name: str) -> bool:
    library_class = getattr(sys.modules.get("datasets"), class_name, None)  # the user may have a `datasets` module too
    return isinstance(library_class, type) and isinstance(value, library_class)


def is_hugging_face_table(dataset: Any) -> bool:
    return _is_instance(dataset, "Dataset")


def is_hugging_face_stream(dataset: Any) -> bool:
    return _is_instance(dataset, "IterableDataset")


def is_hugging_face_splits(value: Any) -> bool:
    return _is_instance(value, "DatasetDict") or _is_instance(value, "IterableDatasetDict")


def _links(dataset: Any) -> list[Any]:
    links = [dataset._ex_iterable] if is_hugging_face_stream(dataset) else []
    for link in links:  # the list grows during the loop
        links += filter(None, [getattr(link, "ex_iterable", None), *getattr(link, "ex_iterables", ())])
    return links


def users_functions(dataset: Any) -> list[Any]:
    """Return the user's functions that a table or stream calls while loading, and their arguments."""
    if is_hugging_face_table(dataset):
        return list(dataset.format["format_kwargs"].values())
    names = ("function", "mask_function", "fn_kwargs", "generate_examples_fn")
    return [found for link in _links(dataset) for name in names if (found := getattr(link, name, None))]


def shuffle_buffers(dataset: Any) -> list[Any]:
    """Return the links that have a shuffle buffer. The stream's `state_dict` omits the buffered samples."""
    return [link for link in _links(dataset) if "BufferShuffled" in type(link).__name__]


def shuffle_seeds(dataset: Any) -> list[int]:
    """Return, for each `shuffle` of the stream, a number that depends only on its seed."""
    return [int(copy.deepcopy(link.generator).integers(1 << 63)) for link in shuffle_buffers(dataset)]
