"""Replaces the parts of `torch.cuda` that a CPU build of PyTorch lacks."""

import ctypes
import os
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import emulated_nccl
import torch

native = ctypes.CDLL(os.environ["CUDA_EMULATOR"])
native.visible_gpus.restype = ctypes.c_char_p
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t
_kernels = torch.library.Library("aten", "IMPL")


def note_wait(*args, **kwargs):
    if native.warns_of_waits():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def do_nothing(*args, **kwargs):
    pass


class Generator:
    """The device's own. Its state has the form of the CPU generator's."""

    def manual_seed(self, seed):
        self.set_state(torch.Generator().manual_seed(seed).get_state())
        return self

    def set_state(self, state):
        native.set_generator_state(Pointer(state._cdata))

    def get_state(self):
        state = torch.default_generator.get_state()
        native.read_generator_state(Pointer(state._cdata))
        return state


class Event:
    """All work is done at once, so there is never anything to wait for."""

    __init__ = record = wait = do_nothing
    synchronize = note_wait

    def query(self):
        return True


class Stream(nullcontext):
    wait_stream = wait_event = do_nothing
    synchronize = note_wait

    def __init__(self, *args, **kwargs):
        super().__init__()

    @property
    def device(self):
        return torch.device("cuda", native.current_device())

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        return event or Event()


def _is_available():
    native.start_driver()  # as the real one does, after which no fork can use CUDA
    return native.device_count() > 0


def _lazy_init():
    if native.is_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess (emulated)")
    native.start_driver()
    if not torch.cuda._initialized:
        torch.cuda._initialized = True
        Generator().manual_seed(int.from_bytes(os.urandom(6)))
        for call, _ in [*torch.cuda._queued_calls, *filter(None, torch.cuda._lazy_seed_tracker.get_calls())]:
            call()


def _exchange_device(index):
    before = native.current_device()
    if index >= 0:
        _lazy_init()
        if index >= native.device_count():
            raise RuntimeError("CUDA error: invalid device ordinal (emulated)")
        native.set_device(index)
    return before


def _properties(device=None):
    _lazy_init()
    uuid = native.visible_gpus().decode().split(",")[native.current_device()]
    return SimpleNamespace(
        name="Emulated GPU", uuid=uuid, major=8, minor=0, total_memory=1 << 34, multi_processor_count=1
    )


def _replace_functions():
    stream = Stream()
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: native.pin(Pointer(address), Size(size)),
        cudaHostUnregister=lambda address: native.unpin(Pointer(address)),
    )
    vars(torch.cuda).update(
        is_available=_is_available,
        device_count=lambda: native.device_count(),
        _lazy_init=_lazy_init,
        _is_in_bad_fork=lambda: bool(native.is_bad_fork()),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        default_generators=(Generator(),) * int(os.environ["CUDA_EMULATOR_GPUS"]),
        get_device_properties=_properties,
        is_bf16_supported=lambda *args, **kwargs: True,
        is_current_stream_capturing=lambda: False,
        synchronize=note_wait,
        set_sync_debug_mode=lambda mode: native.warn_of_waits(mode == "warn"),
        empty_cache=do_nothing,
        reset_peak_memory_stats=do_nothing,
        max_memory_allocated=lambda device=None: 0,
        Stream=Stream,
        Event=Event,
        stream=lambda stream: nullcontext(),
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        set_stream=do_nothing,
        cudart=lambda: runtime,
        check_error=do_nothing,
    )
    vars(torch.cuda.random).update(_lazy_init=_lazy_init, device_count=torch.cuda.device_count)
    vars(torch._C).update(
        _cuda_getDevice=lambda: native.current_device(),
        _cuda_setDevice=_exchange_device,
        _cuda_clearCublasWorkspaces=do_nothing,
    )
    torch.Tensor.record_stream = do_nothing
    torch.accelerator.current_stream = torch.cuda.current_stream


def _replace_storage_methods():
    """PyTorch's own are compiled for each kind of device."""
    kind = torch.UntypedStorage
    clone_on_cpu, resize_on_cpu = kind.clone, kind.resize_

    def as_bytes(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def clone(storage):
        return as_bytes(storage).clone().untyped_storage() if storage.is_cuda else clone_on_cpu(storage)

    def to(storage, *, device, non_blocking=False):
        return as_bytes(storage).to(device, non_blocking=non_blocking).untyped_storage()

    def resize(storage, size):
        if not storage.is_cuda:
            return resize_on_cpu(storage, size)
        native.resize_storage(Pointer(storage._cdata), Size(size))
        return storage

    kind.clone, kind.to, kind.resize_ = clone, to, resize


def _add_widening_softmax(name):
    """Only CUDA's softmax takes 16 bits and gives 32."""
    forward_kernel = getattr(torch.ops.aten, name).out
    backward_kernel = getattr(torch.ops.aten, f"{name}_backward_data").out

    def forward(inputs, dim, widens):
        inputs = inputs.float() if widens else inputs
        return forward_kernel(inputs, dim, False, out=inputs.new_empty(inputs.shape))

    def backward(gradient, output, dim, dtype):
        result = {backward_kernel._schema.arguments[-1].name: gradient.new_empty(gradient.shape)}
        return backward_kernel(gradient, output, dim, gradient.dtype, **result).to(dtype)

    _kernels.impl(name, forward, "CUDA")
    _kernels.impl(f"{name}_backward_data", backward, "CUDA")


def install():
    native.install()
    native.run_operator_on_host(b"aten::copy_")
    emulated_nccl.install(native, note_wait)
    _replace_storage_methods()
    _add_widening_softmax("_softmax")
    _add_widening_softmax("_log_softmax")
    _replace_functions()
