"""Loads a few samples to check that the data is reproducible and has not changed.

These trials run in a child process, so that they do not affect the dataset, its generators or its open files.
"""

import itertools
import math
import multiprocessing
import operator
import os
import pickle
import signal
import stat
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from stagewise.data.data_sources import DataPart, DataSource, set_epoch
from stagewise.data.loading.seeded_loads import SeededLoads
from stagewise.data.loading.workers import run_worker_inits
from stagewise.data.orders import Sampled
from stagewise.data.own_generators import AFTER_SETUP, OwnGenerators, States, roots_of
from stagewise.data.seeds import derive_seed, fixed_entropy, reseed

Result = TypeVar("Result")

REPEATABLE = (
    "Draw from the global generators of torch, NumPy or Python, or from one that the data holds as an attribute. Take "
    "no seed from the clock, the process id or os.urandom, and put no such value into a sample."
)

_SAMPLES = 32
_SECONDS_OF_LOADING = 2
_TIMEOUT_SECONDS = 60
_STREAM_TIMEOUT_SECONDS = 10
_DIGESTED = 4096  # the most values to hash per tensor or list
Sketch = tuple[int, float, float]
"""A digest of a sample's integers and texts, a weighted sum of its floats, and their norm."""

_VALUES = 64  # the most values to sketch per tensor or list
_TOLERANCE = 1e-3
_WEIGHTS = [math.cos(number**2) for number in range(1021)]  # irregular, so that the sum depends on the order


@dataclass(frozen=True)
class SampleCheck:
    """The result of loading a few samples twice."""

    digests: list[int]  # of a fixed choice of samples; empty if the two loads differ
    sketches: list[Sketch]  # of the same samples
    batches_repeat: bool
    first_batch: list[int]  # for each part, the digest of its first sample as a batch
    orders: list[int]  # for each part, a digest of its sampler's first order
    stateful_samplers: list[int]  # the parts whose sampler gives a different order when iterated again
    origins: States  # the data's own generators after setup and the first load


def sample_digest(value: Any) -> int:
    """Return a digest that is equal for equal samples. For an unknown type, only the type's name is hashed."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        flat = value.detach().reshape(-1)
        chosen = flat[:: len(flat) // _DIGESTED + 1].cpu().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(chosen.view(torch.uint8).numpy().data if len(chosen) else b"")
    if hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        return zlib.crc32(array.flat[:: array.size // _DIGESTED + 1].tobytes())
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        is_flat = all(isinstance(item, int | float | str) for item in (*value[:1], *value[-1:]))
        if isinstance(value, list) and is_flat and len(value) > _SAMPLES:
            return zlib.crc32(repr(value[:_DIGESTED]).encode(errors="replace"))
        return zlib.crc32(repr([sample_digest(item) for item in value[:_SAMPLES]]).encode())
    text = repr(value) if isinstance(value, int | float | str | bytes) else type(value).__name__
    return zlib.crc32(text.encode(errors="replace"))


def try_samples(source: DataSource) -> SampleCheck | None:
    """Load samples of indexed data twice in a child process. Return None if the child fails."""
    return call_in_child(lambda: _try_samples(source), _TIMEOUT_SECONDS)


def try_first_sample(source: DataSource) -> SampleCheck | None:
    """Load the first sample in a second child, to detect values that differ between processes or over time."""

    def later() -> SampleCheck:
        _move_clock()
        return _try_samples(source, is_short=True)

    return call_in_child(later, _TIMEOUT_SECONDS)


def _try_samples(source: DataSource, *, is_short: bool = False) -> SampleCheck:
    loads = SeededLoads(source, {})  # no origins: the digests should identify the data, not its seeds
    _set_up(source, loads.generators)
    positions = []  # for each part, spread over its epoch
    orders, stateful_samplers = [], []
    for number, part in enumerate(source.parts):
        assert part.order is not None
        size = part.order.size(0, 0)
        stride = max(1, _SAMPLES // size)  # a small dataset has fewer
        positions.append([size * at // _SAMPLES for at in range(0, _SAMPLES, stride)])
        first = part.order.take(0, 0, 0, _DIGESTED) if isinstance(part.order, Sampled) else []
        orders.append(sample_digest(first))
        if isinstance(part.order, Sampled) and not is_short:
            again = part.order.run_through(0, 0)
            if not all(map(np.array_equal, first, again)):
                stateful_samplers.append(number)
    digests, sketches, of_batches, origins = [], [], [], _states(loads.generators)
    samples_repeat = batches_repeat = True
    began = time.monotonic()
    for chosen in zip(*positions, strict=False):
        for part, position in zip(source.parts, chosen, strict=True):
            sketch, of_samples, of_batch = _load_at(part, position, loads)
            _, of_samples_again, of_batch_again = _load_at(part, position, loads)
            samples_repeat &= of_samples == of_samples_again
            batches_repeat &= of_batch == of_batch_again
            of_batches.append(of_batch)
            digests.append(derive_seed(of_samples, of_batch))
            sketches.append(sketch)
        if not any(chosen):  # the first load, which may have created a generator
            origins = {**_states(loads.generators), **origins}
        if is_short or time.monotonic() - began > _SECONDS_OF_LOADING:
            break
    if not (samples_repeat and batches_repeat):
        digests, sketches = [], []
    return SampleCheck(
        digests, sketches, batches_repeat, of_batches[: len(source.parts)], orders, stateful_samplers, origins
    )


def _set_up(source: DataSource, generators: OwnGenerators) -> None:
    generators.find()
    generators.seed(0)
    with fixed_entropy():
        reseed(0)
        run_worker_inits(source.parts)
        for part in source.parts:
            reseed(0)
            set_epoch(part.dataset, 0)
            if isinstance(part.order, Sampled):
                part.order.seed_with(OwnGenerators(roots_of(source), {}))


def _states(generators: OwnGenerators) -> States:
    generators.find()
    return {AFTER_SETUP + path: derive_seed(repr(state)) for path, state in generators.states().items()}


def _load_at(part: DataPart, position: int, loads: SeededLoads) -> tuple[Sketch, int, int]:
    """Return the sample's sketch, its digest, and the digest of its collated batch."""
    assert part.order is not None
    indices = part.order.take(0, 0, position, position + 1)

    def load() -> tuple[Sketch, int, int]:
        samples = part.samples(indices)
        return sketch_of(samples), sample_digest(samples), sample_digest(part.collate(samples))

    return loads.load(load, derive_seed("trial", position))


def _move_clock() -> None:
    """Advance a child's clock by a second, so that even a seed taken from whole seconds differs."""
    now = time.time
    time.time = lambda: now() + 1


def is_repeatable(read: Callable[[], Iterator[Any]]) -> bool:
    """Whether `read` starts with the same items in two child processes. Also True if a child fails."""

    def first_digests() -> list[int]:
        items = read()
        digests = [sample_digest(item) for item in itertools.islice(items, 1)]
        end = time.monotonic() + _SECONDS_OF_LOADING / 2
        while len(digests) < _SAMPLES and time.monotonic() < end and (item := next(items, items)) is not items:
            digests.append(sample_digest(item))
        return digests

    def later_digests() -> list[int]:
        _move_clock()
        return first_digests()

    first = call_in_child(first_digests, _STREAM_TIMEOUT_SECONDS)
    second = call_in_child(later_digests, _STREAM_TIMEOUT_SECONDS) if first else None
    return all(one == other for one, other in zip(first or (), second or (), strict=False))


def call_in_child(function: Callable[[], Result], seconds: int) -> Result | None:
    """Call the function in a forked process. Return its result, or None if it fails or times out."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # as for a loader's workers
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)  # in case the parent is killed
            _detach_files(sender)
            torch.set_num_threads(1)
            sender.send_bytes(pickle.dumps(function()))  # `send` would leave tensors in this process's memory
        finally:
            os._exit(0)
    sender.close()
    try:
        with receiver, suppress(EOFError):
            if receiver.poll(seconds):
                result: Result = pickle.loads(receiver.recv_bytes())
                return result
        return None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _detach_files(kept: Connection) -> None:
    """Stop sharing file offsets, connections and locks with the parent process."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for entry in list(Path("/proc/self/fd").iterdir()):
        descriptor = int(entry.name)
        if descriptor in (kept.fileno(), nowhere):
            continue
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and descriptor > 2:
                reopened = os.open(entry, os.O_RDONLY)
                os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, descriptor)
                os.close(reopened)
            else:
                os.dup2(nowhere, descriptor)


def sketch_of(sample: Any) -> Sketch:
    exact: list[Any] = []
    floats: list[float] = []
    for values in _leaves(sample):
        if values and isinstance(values[0], float):
            floats += filter(math.isfinite, values)
        else:
            exact += values
    weighted = sum(map(operator.mul, floats, itertools.cycle(_WEIGHTS)))
    return zlib.crc32(repr(exact).encode(errors="replace")), float(weighted), math.hypot(*floats)


def are_alike(one: Sketch, other: Sketch) -> bool:
    return one == other or (one[0] == other[0] and math.dist(one[1:], other[1:]) <= _TOLERANCE * one[2])


def _leaves(value: Any) -> Iterator[list[Any]]:
    """Yield a subset of the values of each tensor, array, number and string in the sample."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_complex():
            flat = value.reshape(-1)
            yield (flat if len(flat) < _VALUES else flat[:: len(flat) // _VALUES + 1]).tolist()
    elif hasattr(value, "__array_interface__"):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            yield array.flat[:: array.size // _VALUES + 1].tolist()
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key])
    elif isinstance(value, list | tuple):
        for item in value[:: len(value) // _VALUES + 1]:
            yield from _leaves(item)
    elif isinstance(value, str):
        yield [value.rpartition("/")[2] if value.startswith(("/", "file:")) else value]
    elif isinstance(value, bytes):
        yield [zlib.crc32(value)]
    elif isinstance(value, int | float):
        yield [value]
