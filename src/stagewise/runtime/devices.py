"""All CUDA-specific code: choosing a device, seeding it, synchronizing, copying to it and measuring its memory.

local_gpus.py assigns a machine's GPUs to jobs, before any of them imports torch.
"""

import functools
import mmap
import os
import resource
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stagewise.errors import StagewiseError

Accelerator = Literal["cpu", "cuda"]

_SMALL_BYTES = 1 << 20
_CHANGED_UNSEEN = (
    "Labels or class weights were changed on the GPU, outside PyTorch. Let that code write into a new tensor."
)
_host_copies = WeakIdKeyDictionary()  # keyed by the tensor on the GPU
_DATA: Any = Tensor.data
_UNTRACKED = "_stagewise_untracked"  # marks a storage that may change without a new version


def count() -> int:
    return torch.cuda.device_count()


def choose(needed: int, index: int = 0) -> Accelerator:
    """Select the GPU `index` for this process. `needed` is the job's GPU count on this node, or 0 for the CPU."""
    if not needed:
        return "cpu"
    if (visible := count()) < needed:
        raise StagewiseError(
            f"resources.gpus asks for {needed} GPU(s) here, but {visible or 'none'} can be seen. "
            "To train on the CPU instead, set trainer: {accelerator: cpu}."
        )
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which cuBLAS needs to be deterministic
    torch.cuda.set_device(index)
    torch.cuda.init()
    _watch_data_attribute()
    return "cuda"


def gpu_model() -> str:
    return torch.cuda.get_device_name()


def is_bad_fork() -> bool:
    """Whether this process was forked from one that had started CUDA, and so cannot use it."""
    return bool(torch.cuda._is_in_bad_fork())  # noqa: SLF001


def seed(value: int) -> None:
    """Seed the GPU's generator, if one is in use. This is quick enough for every step."""
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(value)


def seed_on_first_use(value: int) -> None:
    """Seed CUDA lazily, for code that may initialize it itself."""
    if not torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)


def generators() -> Sequence[torch.Generator]:
    return torch.cuda.default_generators


def generator_state() -> Tensor | None:
    """Return the GPU generator's state, or None if no GPU is in use."""
    return torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None


def set_generator_state(state: Tensor) -> None:
    torch.cuda.set_rng_state(state)


def wait() -> None:
    """Wait for the GPU to finish its queued work, if one is in use."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move the tensor to the device, without waiting for a copy to a GPU."""
    if not _can_be_pinned(tensor) or device.type != "cuda":
        return tensor.to(device)
    return _pinned(tensor).to(device, non_blocking=True)


def send_ahead(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `send`, but on a separate stream, so that the copy overlaps with earlier GPU work.

    `on_host` can still return the CPU copy afterwards.
    """
    if not _can_be_pinned(tensor):
        return tensor.to(device)
    pinned, copying, computing = _pinned(tensor), _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        sent = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)
    note_host_copy(sent, pinned)
    return sent


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _can_be_pinned(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and not (tensor.requires_grad or tensor.is_quantized)


def _pinned(tensor: Tensor) -> Tensor:
    """Return the tensor in pinned memory. `pin_memory` would fail on an expanded tensor."""
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class _HostCopy(NamedTuple):
    values: Tensor
    version: int  # the GPU tensor's version counter, which its views share
    storage: weakref.ref[torch.UntypedStorage]


def note_host_copy(tensor: Tensor, values: Tensor) -> None:
    if not tensor.is_inference():  # such a tensor has no version
        _host_copies[tensor] = _HostCopy(values, tensor._version, weakref.ref(tensor.untyped_storage()))  # noqa: SLF001


@functools.cache
def _watch_data_attribute() -> None:
    """Make any read of `tensor.data` invalidate host copies, as writes through it do not change the version."""

    def read(tensor: Tensor) -> Any:
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cuda and tensor.layout == torch.strided:
            with suppress(NotImplementedError):  # within vmap, a tensor has no storage
                setattr(tensor.untyped_storage(), _UNTRACKED, True)
        return _DATA.__get__(tensor)

    Tensor.data = property(read, _DATA.__set__)  # type: ignore[assignment]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Do `tensor.data.copy_(values)`, without ruling out later host copies."""
    _DATA.__get__(tensor).copy_(values)
    if tensor.is_cuda:
        _host_copies.pop(tensor, None)


def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor's CPU copy if one is known and up to date, or else the tensor itself."""
    if tensor.is_cpu or torch.compiler.is_compiling() or (copy := _host_copies.get(tensor)) is None:
        return tensor
    storage = tensor.untyped_storage()
    is_current = copy.version == tensor._version and copy.storage() is storage  # noqa: SLF001
    return copy.values if is_current and not hasattr(storage, _UNTRACKED) else tensor


def checked_on_host(tensor: Tensor, *, fetch: bool = False) -> Tensor:
    """Like `on_host`, for values that affect a result. `fetch` makes a copy if none is known, which synchronizes.

    Compiled code could change the tensor unnoticed, so the GPU compares the two asynchronously, and a mismatch ends the
    process.
    """
    if (values := on_host(tensor)) is not tensor:
        sent = send(values, tensor.device)
        is_same = torch.isclose(tensor, sent, rtol=1e-2, equal_nan=True) if sent.is_floating_point() else tensor == sent
        torch._assert_async(is_same.all(), _CHANGED_UNSEEN)  # noqa: SLF001
    elif fetch and tensor.is_cuda:
        note_host_copy(tensor, values := tensor.detach().cpu())
    return values


def host_buffer(like: Tensor) -> Tensor:
    """Return a reusable CPU buffer shaped like the tensor, pinned if the tensor is on a GPU.

    PyTorch rounds pinned allocations up to a power of two, so large buffers use mmap instead. The mapping is shared, as
    Linux would copy private pinned pages each time a loader forks a worker.
    """
    if not like.is_cuda or like.nbytes < _SMALL_BYTES:
        return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)
    flat = torch.frombuffer(mmap.mmap(-1, like.nbytes, mmap.MAP_SHARED), dtype=like.dtype)
    storage, runtime, owner = flat.untyped_storage(), torch.cuda.cudart(), os.getpid()
    torch.cuda.check_error(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), 0))
    buffer = flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
    # The callback keeps the storage alive until it is unregistered.
    weakref.finalize(buffer, lambda: os.getpid() == owner and runtime.cudaHostUnregister(storage.data_ptr()))
    return buffer


def peak_memory(device: torch.device) -> int:
    """Return the peak memory in bytes: of the tensors on a GPU, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
