"""Replaces the shuffle buffer of a Hugging Face stream, so that a resume rereads at most one buffer.

The library's buffer can hold a sample indefinitely, and its state does not record which samples it holds. The
replacement reads a window of the buffer's size, and yields all of it before reading more.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import BufferShuffledExamplesIterable, _BaseExamplesIterable


def with_windows(stream: Any) -> Any:
    """A copy of the stream that shuffles in windows."""
    copied = copy.copy(stream)
    copied._ex_iterable = _replaced(stream._ex_iterable)
    return copied


def _replaced(link: Any) -> Any:
    if isinstance(link, BufferShuffledExamplesIterable):
        source = link.ex_iterable
        # That link reads several files in threads, which would draw from the global generators at any time.
        if type(source).__name__ == "InterleavedShardsExamplesIterable":
            source = source.ex_iterable
        return ShuffledWindows(
            _replaced(source), link.buffer_size, int(copy.deepcopy(link.generator).integers(1 << 63))
        )
    link = copy.copy(link)
    if hasattr(link, "ex_iterable"):
        link.ex_iterable = _replaced(link.ex_iterable)
    if hasattr(link, "ex_iterables"):
        link.ex_iterables = [_replaced(inner) for inner in link.ex_iterables]
    return link


class ShuffledWindows(_BaseExamplesIterable):  # type: ignore[misc]
    """A stream link that shuffles one window at a time. `datasets` calls these methods."""

    def __init__(self, ex_iterable: Any, size: int, seed: int, epoch: int = 0) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable
        self.size = size
        self.seed = seed
        self.epoch = epoch

    @property
    def is_typed(self) -> bool:
        return bool(self.ex_iterable.is_typed)

    @property
    def features(self) -> Any:
        return self.ex_iterable.features

    @property
    def num_shards(self) -> int:
        return int(self.ex_iterable.num_shards)

    @property
    def iter_arrow(self) -> Any:
        return self._tables if self.ex_iterable.iter_arrow else None

    def shift_rngs(self, value: int) -> "ShuffledWindows":
        return ShuffledWindows(self.ex_iterable, self.size, self.seed, value)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "ShuffledWindows":
        return ShuffledWindows(self.ex_iterable.shuffle_data_sources(generator), self.size, self.seed, self.epoch)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "ShuffledWindows":
        source = self.ex_iterable.shard_data_sources(num_shards, index, contiguous=contiguous)
        return ShuffledWindows(source, self.size, self.seed, self.epoch)

    def _init_state_dict(self) -> dict[str, Any]:
        """`source` is the inner link's state at the window's start; `given` is the number of samples yielded since."""
        self.ex_iterable._init_state_dict()
        self._state_dict: dict[str, Any] = {"source": None, "window": 0, "given": 0}
        return self._state_dict

    def _go_to_window(self) -> dict[str, Any]:
        """Move the inner link to the start of the current window. Return the state dict, which the caller updates."""
        state = self._state_dict or self._init_state_dict()
        if state["source"] is not None:
            self.ex_iterable.load_state_dict(state["source"])
        return state

    def _order(self, window: int, count: int) -> list[int]:
        order: list[int] = np.random.default_rng([self.seed, self.epoch, window]).permutation(count).tolist()
        return order

    def _end_window(self, state: dict[str, Any]) -> None:
        state.update(source=self.ex_iterable.state_dict(), window=state["window"] + 1, given=0)

    def __iter__(self) -> Iterator[Any]:
        state = self._go_to_window()
        examples = iter(self.ex_iterable)
        while window := list(itertools.islice(examples, self.size)):
            for index in self._order(state["window"], len(window))[state["given"] :]:
                state["given"] += 1
                yield window[index]
            self._end_window(state)

    def _tables(self) -> Iterator[tuple[str, pa.Table]]:
        """Yield each window as one table. The link that reads it tracks the position within the window."""
        state = self._go_to_window()
        tables = (table for _, table in self.ex_iterable.iter_arrow())
        while window := _at_least(self.size, tables):
            joined, key = pa.concat_tables(window), str(state["window"])
            shuffled = joined.take(self._order(state["window"], len(joined)))
            self._end_window(state)
            yield key, shuffled


def _at_least(rows: int, tables: Iterator[pa.Table]) -> list[pa.Table]:
    """Return the next tables, until they total `rows` rows or run out."""
    taken, count = [], 0
    for table in filter(len, tables):
        taken.append(table)
        count += len(table)
        if count >= rows:
            break
    return taken
