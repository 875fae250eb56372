"""Runs the user's model outside of the training steps, without affecting later training."""

import contextlib
import functools
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer

from stagewise.data.data_sources import member_datasets
from stagewise.data.loading.repeatability import call_in_child
from stagewise.data.loading.training_data import TrainingData
from stagewise.patches.replacing import replaced
from stagewise.training.lightning.internals import user_callbacks, user_objects, without_logger
from stagewise.training.model.side_effects import without_side_effects
from stagewise.training.model.train_module import train_module
from stagewise.training.parallel.sharded_tensors import is_sharded
from stagewise.user_state.owners import Search
from stagewise.user_state.snapshot import Snapshot

Result = TypeVar("Result")

_SECONDS_IN_FORK = 600
_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_THE_USERS = ("__pycache__", "/.cache/", "/dev/", "/proc/", "torchinductor", "/.triton/")
_thread = threading.local()


class Irreversible(BaseException):
    """The pass would do something that cannot be undone. The user's `except Exception` does not catch this."""


def training_objects(trainer: Trainer, *, with_data: bool) -> dict[str, Any]:
    """Return all objects that the user's steps and hooks can change. Without hooks or callbacks, only the model."""
    roots = user_objects(trainer)
    if not (train_module(trainer.lightning_module).has_user_hooks or user_callbacks(trainer)):
        return roots
    schedulers = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
    groups = [optimizer.param_groups for optimizer in trainer.optimizers]
    roots["optimizers"] = SimpleNamespace(param_groups=groups, schedulers=schedulers)
    if with_data and isinstance(data := trainer.train_dataloader, TrainingData):
        datasets = [member for part in data.source.parts for member in member_datasets(part.dataset)]
        roots["data"] = [getattr(trainer, "datamodule", None), *datasets]
    return roots


def extra_pass(trainer: Trainer, function: Callable[[], Result]) -> Result:
    """Call a function that runs the model. Raise Irreversible if that could have a lasting effect.

    State is restored from a snapshot. On the CPU, code that may have state outside the snapshot runs in a child
    process.
    """
    module, should_stop = trainer.lightning_module, trainer.should_stop
    has_hooks = train_module(module).has_user_hooks
    roots = training_objects(trainer, with_data=True) if has_hooks else {"": module}
    snapshot = Snapshot(roots, Search(in_data=has_hooks), weights=True)
    try:
        with without_side_effects(module, snapshot), without_logger(trainer), _uncompiled(), _leaving_no_output():
            holds_iterator = bool(snapshot.iterators(with_files=True))
            may_hide_state = trainer.training and (snapshot.is_partial or has_hooks)
            can_fork = module.device.type == "cpu" and not any(map(is_sharded, module.parameters()))
            if can_fork and (holds_iterator or may_hide_state):
                return _in_fork(function)
            if holds_iterator:
                raise Irreversible("it holds an iterator")
            return function()
    finally:
        trainer.should_stop = should_stop


def is_in_extra_pass() -> bool:
    return bool(getattr(_thread, "refuses_writes", False))


def _in_fork(function: Callable[[], Result]) -> Result:
    def outcome() -> bytes:  # plain pickle, as torch's would need the child to stay alive
        torch.distributed.group.WORLD = None  # its threads are not forked, so a collective would hang
        try:
            return pickle.dumps((function(), None))
        except (Exception, Irreversible) as error:
            return pickle.dumps((None, error))

    sent = call_in_child(outcome, _SECONDS_IN_FORK)
    if sent is None:
        raise Irreversible("it does not run in a child process")
    result, error = pickle.loads(sent)
    if error:
        raise error
    return result  # type: ignore[no-any-return]


@contextmanager
def in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Context with all modules in eval mode. It calls no `train` method, as one may change weights."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _uncompiled() -> AbstractContextManager[Any]:
    """Keep a compiled model from being compiled again. The compiler is not imported just for that."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def _leaving_no_output() -> Iterator[None]:
    """Context in which stdout is discarded, breakpoints are skipped, and this thread cannot write files."""
    _install_audit_hook()
    _thread.refuses_writes = True
    try:
        with contextlib.redirect_stdout(io.StringIO()), replaced(sys, "breakpointhook", lambda *_, **__: None):
            yield
    finally:
        _thread.refuses_writes = False


@functools.cache
def _install_audit_hook() -> None:
    def refuse_write(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "pdb.Pdb" and is_in_extra_pass():
            raise Irreversible("it starts a debugger")
        if event == "open" and is_in_extra_pass() and arguments[2] & _WRITING:
            path = arguments[0]
            is_users = not isinstance(path, int) and not any(part in os.fsdecode(path) for part in _NOT_THE_USERS)
            if is_users and _is_called_by_users_code():
                raise Irreversible(f"it writes {os.fsdecode(path)}")

    sys.addaudithook(refuse_write)


def _is_called_by_users_code() -> bool:
    """Whether the user's code opens the file, rather than an import or Stagewise's input tracking."""
    frame: Any = sys._getframe(2)  # noqa: SLF001
    while frame and not str(frame.f_globals.get("__name__")).startswith(("stagewise.", "importlib")):
        frame = frame.f_back
    return frame is None or not str(frame.f_globals["__name__"]).startswith(("stagewise.provenance", "importlib"))
