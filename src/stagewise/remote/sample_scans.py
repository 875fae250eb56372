"""Looks for training samples in a checkpoint: in the saved state of the data's objects, and in fitted blocks.

A stage cannot resume or predict without that state, so it is not left out. The checkpoint stays here instead.
"""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stagewise.errors import StagewiseError
from stagewise.nested import children, tree_leaves
from stagewise.tensor_files.stored_tensors import StoredTensor, dense_stride
from stagewise.weights.formats.detection import open_checkpoint
from stagewise.weights.formats.weight_entries import raw_entry

_OF_STREAM = ("dataset_state", "dataset_iter_state")  # StatefulDataLoader's keys for what `state_dict` returns
_OF_GENERATORS = (624, 625, 5056)  # the lengths of the random states of NumPy, Python and PyTorch
_ROWS_ATTRIBUTE = re.compile(r"(.*_)?X(_.*)?|training_data_|support_vectors_")  # scikit-learn's names
_FEW_ROWS = 4
_FEW_VALUES = 16
_FEW_RECORDS = 8
_SHORTEST_COLUMN = 32
_SHORTEST_TEXT = 20  # in an array
_COMPARED_INTEGERS = 1000  # of each list
_INTEGER_CODES = {"int32": "i", "int64": "q"}
_WORDS_OF_A_NAME = 3  # at most, as for a class


def refuse_samples_in(checkpoint: Path) -> None:
    opened = open_checkpoint(checkpoint)
    entry = raw_entry(opened)
    blocks = json.loads(entry.get("blocks") or "null")
    in_config = {leaf for leaf in tree_leaves(entry.get("config")) if isinstance(leaf, str)}
    if attribute := next(_attributes_with_rows(blocks), None):
        where = f"a step of its blocks has kept training rows, as {attribute}"
    elif any(map(_holds_samples, _stream_states(opened.content))):
        where = "the state_dict of its stream seems to hold samples, as a shuffle buffer does"
    elif holder := next((name for name, one in _data_states(opened.content) if _has_records(one, in_config)), None):
        where = f"its data module or dataset seems to hold samples, in {holder}"
    else:
        return
    raise StagewiseError(f"{where}. If the remote may have your samples, write push_samples: true")


def _values(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each key or index with its value, at any depth. A pickle may share a container, or nest it in itself."""
    waiting, seen = [value], set()
    while waiting:
        if isinstance(container := waiting.pop(), dict | list | tuple) and id(container) not in seen:
            seen.add(id(container))
            for key, item in children(container):
                waiting.append(item := _as_tensor(item))
                yield key, item


def _as_tensor(value: Any) -> Any:
    """Describe a NumPy array, which checkpoints/codec.py has stored as bytes, as a tensor. Return all else as it is."""
    match value:
        case {"arguments": [StoredTensor() as data, str(dtype), list(shape)]}:
            if dtype[1] in "US" and int(dtype[2:]) >= _SHORTEST_TEXT:
                shape = [*shape, int(dtype[2:]), 1]  # a row for each text
            name = "float32" if dtype[1] == "f" else {"<i4": "int32", "<i8": "int64"}.get(dtype, "uint8")
            return replace(data, dtype=name, shape=tuple(shape), stride=dense_stride(tuple(shape)))
    return value


def _attributes_with_rows(blocks: Any) -> Iterator[str]:
    for key, value in _values(blocks):
        is_pair = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
        name, array = value if is_pair else (key, value)
        shape = array.get("shape", ()) if isinstance(array, dict) else ()
        if (len(shape) > 1 and _ROWS_ATTRIBUTE.fullmatch(str(name))) or name == "component_indices_":  # Nystroem's
            yield name


def _stream_states(content: Any) -> Iterator[Any]:
    return (value for key, value in _values(content) if key in _OF_STREAM)


def _data_states(content: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield what the checkpoint has of the data module and the datasets, each with a phrase for it."""
    yield "the arguments that save_hyperparameters has kept", content.get("datamodule_hyper_parameters")
    for key, value in content.items():
        if str(key).rpartition(".")[2].lstrip("_")[:1].isupper():  # Lightning's key is the data module's class
            yield f"the state_dict of {key}", value
    for process in content.get("stagewise", {}).get("processes", ()):
        for owners in (process.get("data") or {}).values():
            for attributes in (one for path, one in owners.items() if not path.startswith("sampler")):
                yield from (
                    (f'the attribute "{name}", which a hook has changed', one) for name, one in attributes.items()
                )


def _has_records(state: Any, in_config: set[str]) -> bool:
    """Whether it has sentences or a table. It may also have names, weights, a square matrix, and lists of indices."""
    texts, rows = set(), 0
    integers: list[Sequence[int]] = []
    columns: Counter[int] = Counter()  # by length
    for _, value in _values([state]):
        if isinstance(value, str) and _is_sentence(value):
            texts.add(value)
        elif isinstance(value, StoredTensor) and len(value.shape) > 1:
            rows += 0 if value.shape == (value.shape[0],) * 2 else value.shape[0]
        elif isinstance(value, StoredTensor) and value.elements > 2 and value.elements not in _OF_GENERATORS:
            if value.dtype in _INTEGER_CODES and value.is_plain:
                integers.append(_first_integers(value))
            else:
                columns[value.elements] += 1
        elif isinstance(value, dict) and len(value) > 2:
            rows += sum(type(item) in (int, float) for item in value.values()) > 2
        elif isinstance(value, bytes | list | tuple) and len(value) > 2 and len(value) not in _OF_GENERATORS:
            if all(isinstance(item, int) for item in value):
                integers.append(value[:_COMPARED_INTEGERS])
            elif all(isinstance(item, int | float) for item in value):
                columns[len(value)] += 1
    are_indices = len({item for row in integers for item in row}) == sum(map(len, integers))  # tokens repeat
    rows += sum(
        max(count, length) if count > 2 and length >= _SHORTEST_COLUMN else count for length, count in columns.items()
    )
    return len(texts - in_config) + rows + (0 if are_indices else len(integers)) >= _FEW_RECORDS


def _is_sentence(text: str) -> bool:
    """Some scripts put no spaces between words."""
    return len(text.split()) > _WORDS_OF_A_NAME or sum(ord(letter) > 0xDFF for letter in text) > 3 * _WORDS_OF_A_NAME


def _first_integers(stored: StoredTensor) -> Sequence[int]:
    assert stored.blob is not None
    found = array(_INTEGER_CODES[stored.dtype])
    with stored.blob.opened(stored.offset * found.itemsize) as file:
        found.frombytes(file.read(min(stored.elements, _COMPARED_INTEGERS) * found.itemsize))
    return found


def _holds_samples(state: Any) -> bool:
    """A position has counters, paths, an order and random states. Samples are text, floats, or rows of numbers."""
    words, rows, floats = set(), 0, 0
    for _, value in _values([state]):
        if isinstance(value, str) and "/" not in value:
            if " " in value.strip():
                return True
            words.update([value] * ("." not in value))
        elif isinstance(value, float):
            floats += 1
        elif isinstance(value, StoredTensor) and value.elements not in _OF_GENERATORS:
            floats += value.elements * ("float" in value.dtype)
            rows += value.shape[0] if len(value.shape) > 1 else value.elements > 2
        elif isinstance(value, bytes | list | tuple) and len(value) > 2 and len(value) not in _OF_GENERATORS:
            rows += all(isinstance(item, int) for item in value)
    return rows >= _FEW_ROWS or floats >= _FEW_VALUES or len(words) >= _FEW_VALUES
