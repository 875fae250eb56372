"""Counts the tokens that training has seen, where the batches hold any."""

from collections.abc import Mapping
from typing import Any

import torch

from stagewise.runtime import devices
from stagewise.training.logs.progress_reports import Usage
from stagewise.training.state.attempt_context import AttemptContext

_TOKENS, _MASK = "input_ids", "attention_mask"


def tokens_in(batch: Any) -> int | None:
    """Count the non-padding tokens under keys that end with `input_ids`. None if the batch has no such key."""
    counts: list[int | None] = []
    if isinstance(batch, list | tuple):
        counts = [tokens_in(part) for part in batch]
    elif isinstance(batch, Mapping):
        for key, value in batch.items():
            if isinstance(key, str) and key.endswith(_TOKENS) and torch.is_tensor(value):
                mask = batch.get(key.removesuffix(_TOKENS) + _MASK)
                if isinstance(mask, torch.Tensor) and mask.shape == value.shape:
                    counts.append(int(mask.count_nonzero()))
                else:
                    counts.append(value.numel())
            else:
                counts.append(tokens_in(value))
    found = [count for count in counts if count is not None]
    return sum(found) if found else None


class TokenCounter:
    """Each rank counts its own batches. The counts are summed only for a metrics row or a checkpoint."""

    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.at_start: int | None = 0  # of this attempt; None if its checkpoint has no count
        self.first_step = context.start_point.step
        self.own = 0  # in this attempt and this process
        self.in_batches: bool | None = None  # known from the first batch on

    def count(self, batch: Any) -> None:
        if self.in_batches is not False:
            tokens = tokens_in(batch)
            self.own += tokens or 0
            self.in_batches = self.in_batches or tokens is not None

    def usage(self, *, is_due: bool) -> Usage | None:
        """Return the usage after a step, or None if it is not due or there are no tokens. All ranks call this."""
        process_group, steps = self.context.process_group, self.context.loop.step - self.first_step
        if steps == 1:
            self.in_batches = any(process_group.gather(self.in_batches))
        if not (self.in_batches and (is_due or steps == 1)):
            return None
        peak = devices.peak_memory(self.context.module.device)
        counts, peaks = zip(*process_group.gather((self.own, peak)), strict=True)
        return Usage(self._total(sum(counts)), sum(counts) / steps, max(peaks) / 1e6)

    def _total(self, in_attempt: int) -> int | None:
        return None if self.at_start is None else self.at_start + in_attempt

    def total(self) -> int | None:
        """Return the total for a checkpoint. All ranks call this."""
        return self._total(sum(self.context.process_group.gather(self.own)))
