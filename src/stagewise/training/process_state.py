"""Restores process-wide state after a job, so that another job can run in the same process."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from stagewise.data.seeds import generators_restored
from stagewise.training.lightning.stage_trainer import LIGHTNING_LOGS


@contextmanager
def process_state_restored() -> Iterator[None]:
    """Undo what a trainer sets for the whole process: torch's flags, the generators, warning filters and log levels."""
    matmul_precision = torch.get_float32_matmul_precision()
    benchmark = torch.backends.cudnn.benchmark
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    levels = {name: logging.getLogger(name).level for name in LIGHTNING_LOGS}
    try:
        with generators_restored(), warnings.catch_warnings():
            yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cudnn.benchmark = benchmark
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.utils.deterministic.fill_uninitialized_memory = fills_memory  # type: ignore[attr-defined]
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


_is_training = ContextVar("is_training", default=False)


def is_training() -> bool:
    """Whether this process is currently training a stage."""
    return _is_training.get()


@contextmanager
def training() -> Iterator[None]:
    token = _is_training.set(True)
    try:
        yield
    finally:
        _is_training.reset(token)
