"""Counts the tokens that training has seen, where the batches hold any."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagewise.errors import StagewiseError
from stagewise.runtime import devices
from stagewise.training.logs.progress_reports import Usage
from stagewise.training.model.shared_module import SharedModule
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
        self.in_own_batches = 0  # in this attempt and this process
        self.own_before_step = 0  # before the current step, or after it the last
        self.of_stage: tuple[int, int] | None = 0, 0  # at the attempt's start; see `StageEntry.own_tokens`
        self.counted_ahead = 0  # in this attempt and all processes, if the stage's length is in tokens
        self.in_batches: bool | None = None  # known from the first batch on

    @property
    def _reported(self) -> int | None:
        """A stage whose length is in tokens counts them before each step, and so only those in its batches."""
        module = self.context.module
        return (
            module.reported_tokens
            if isinstance(module, SharedModule) and not self.context.stage.settings.tokens
            else None
        )

    @property
    def own(self) -> int:
        return self.in_own_batches + (self._reported or 0)

    @property
    def has_tokens(self) -> bool:
        return bool(self.in_batches) or self._reported is not None

    def count_ahead(self, micro_batches: Sequence[Any]) -> tuple[int, int]:
        """Return the stage's tokens before and after the coming step. All ranks call this."""
        counts = [tokens_in(batch) for batch in micro_batches]
        own, process_group = [sum(filter(None, counts)), counts.count(None)], self.context.process_group
        tokens, without = process_group.sum_numbers(own) if process_group.size > 1 else own
        if without and not tokens:
            raise StagewiseError(
                f"{self.context.stage.where('tokens')} needs batches with tokens, and these have none. Stagewise "
                "counts the tensors under keys that end with input_ids. Name them so, or use steps or epochs."
            )
        assert self.of_stage is not None
        before = self.of_stage[1] + self.counted_ahead
        self.counted_ahead += round(tokens)
        return before, before + round(tokens)

    def begin_step(self) -> None:
        self.own_before_step = self.own

    def count(self, batch: Any) -> None:
        if self.in_batches is not False or self.context.stage.settings.tokens:
            tokens = tokens_in(batch)
            self.in_own_batches += tokens or 0
            self.in_batches = self.in_batches or tokens is not None

    def usage(self, *, is_due: bool) -> Usage | None:
        """Return the usage after a step, or None if it is not due or there are no tokens. All ranks call this."""
        process_group, steps = self.context.process_group, self.context.loop.step - self.first_step
        if steps == 1:
            self.in_batches = any(process_group.gather(self.has_tokens))
        if not (self.in_batches and (is_due or steps == 1)):
            return None
        peak = devices.peak_memory(self.context.module.device)
        counts, peaks = zip(*process_group.gather((self.own, peak)), strict=True)
        return Usage(self._total(sum(counts)), sum(counts) / steps, max(peaks) / 1e6)

    def _total(self, in_attempt: int) -> int | None:
        return None if self.at_start is None else self.at_start + in_attempt

    def totals(self) -> tuple[int | None, tuple[int, int] | None]:
        """Return a checkpoint's `tokens` and `own_tokens`. All ranks call this."""
        before, now = map(sum, zip(*self.context.process_group.gather((self.own_before_step, self.own)), strict=True))
        if self.of_stage is None or self.context.loop.step == self.first_step:
            return self._total(now), self.of_stage
        return self._total(now), (self.of_stage[1] + before, self.of_stage[1] + now)
