"""Loads a few samples on trial, to learn whether the data repeats itself and whether it is what it was.

A trial runs in a child process, so that it leaves no trace in the dataset, its generators or its open files.
"""

import multiprocessing
import os
import signal
import stat
import time
import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from stagewise.data.loading.workers import run_worker_inits
from stagewise.data.orders import Sampled
from stagewise.data.seeds import derive_seed, reseed
from stagewise.data.sources import DataPart, DataSource, set_epoch

Result = TypeVar("Result")

_SAMPLES = 32
_SECONDS_OF_LOADING = 2
_TIMEOUT_SECONDS = 60
_DIGESTED = 4096  # values of one tensor or list


@dataclass(frozen=True)
class Trial:
    """What loading a few samples twice has shown."""

    digests: list[int]  # of the same few samples each time
    samples_repeat: bool
    order_repeats: bool


def sample_digest(value: Any) -> int:
    """Equal for equal samples. Of an object of an unknown class, only that class counts."""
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


def try_samples(source: DataSource) -> Trial | None:
    """For data with an index. None if a child process cannot load it."""
    return run_in_fork(lambda: _try_samples(source), _TIMEOUT_SECONDS)


def _try_samples(source: DataSource) -> Trial:
    run_worker_inits(source.parts)
    digests = []
    samples_repeat = True
    order_repeats = True
    positions = []  # for each part, spread over its epoch
    for part in source.parts:
        assert part.order is not None
        reseed(0)
        set_epoch(part.dataset, 0)
        size = part.order.size(0, 0)
        stride = max(1, _SAMPLES // size)  # a small dataset has fewer
        positions.append([size * number // _SAMPLES for number in range(0, _SAMPLES, stride)])
        if isinstance(part.order, Sampled) and not part.order.repeats():
            order_repeats = False
    began = time.monotonic()
    for chosen in zip(*positions, strict=False):
        for part, position in zip(source.parts, chosen, strict=True):
            digests.append(_digest_at(part, position))
            if digests[-1] != _digest_at(part, position):
                samples_repeat = False
        if time.monotonic() - began > _SECONDS_OF_LOADING:
            break
    return Trial(digests, samples_repeat, order_repeats)


def _digest_at(part: DataPart, position: int) -> int:
    assert part.order is not None
    indices = part.order.take(0, 0, position, position + 1)
    reseed(derive_seed("trial", position))
    samples = part.samples(indices)
    return derive_seed(sample_digest(samples), sample_digest(part.collate(samples)))


def run_in_fork(function: Callable[[], Result], seconds: int) -> Result | None:
    """What the function returns in a fork of this process; None if it fails there or takes longer."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # as for a loader's workers
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)  # in case the parent is killed
            _detach_files(sender)
            torch.set_num_threads(1)
            sender.send(function())
        finally:
            os._exit(0)
    sender.close()
    try:
        with receiver, suppress(EOFError):
            if receiver.poll(seconds):
                result: Result = receiver.recv()
                return result
        return None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _detach_files(kept: Connection) -> None:
    """Stop sharing the parent's positions in files, its connections and its locks."""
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
