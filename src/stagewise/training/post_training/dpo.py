"""Direct preference optimization (Rafailov et al., 2023). To change it, copy this file and name your class instead."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.training.model.starting_weights import StartingWeights
from stagewise.training.post_training.rows import (
    IGNORED,
    Row,
    answered,
    column,
    log_probabilities,
    padded,
    shared_length,
)


class DPO(nn.Module):
    """Makes the model favour each row's `chosen` answer over its `rejected` one, more than the reference does."""

    takes_rows = True
    without_dropout = True  # so that the model differs from the reference only by its weights

    def __init__(self, tokenizer: Any, beta: float = 0.1, reference: nn.Module | None = None) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.beta = beta
        self.reference = StartingWeights() if reference is None else reference

    def forward(self, model: nn.Module, rows: list[Row]) -> dict[str, Tensor]:
        chosen, rejected = zip(*map(self._pair, rows), strict=True)
        device = next(model.parameters()).device
        inputs = {key: value.to(device) for key, value in padded([*chosen, *rejected], self.tokenizer).items()}
        labels = inputs.pop("labels")[:, 1:]
        reference = partial(self.reference, model) if isinstance(self.reference, StartingWeights) else self.reference
        with torch.no_grad():
            before = log_probabilities(reference(**inputs).logits[:, :-1], labels).sum(1)
        now = log_probabilities(model(**inputs).logits[:, :-1], labels).sum(1)
        chosen_rewards, rejected_rewards = (self.beta * (now - before)).chunk(2)
        margins = chosen_rewards - rejected_rewards
        return {
            "loss": -nn.functional.logsigmoid(margins).mean(),
            "accuracy": (margins > 0).float().mean(),
            "reward/chosen": chosen_rewards.mean(),
            "reward/rejected": rejected_rewards.mean(),
            "length": (labels != IGNORED).sum(1).float().mean(),
        }

    def _pair(self, row: Row) -> list[dict[str, list[int]]]:
        chosen, rejected = column(row, "chosen"), column(row, "rejected")
        start = shared_length(chosen, rejected) if isinstance(chosen, str) == isinstance(rejected, str) else 0
        if row.get("prompt") is not None and not (
            isinstance(row["prompt"], str) and isinstance(chosen, list) and start
        ):
            return answered(self.tokenizer, row, column(row, "prompt"), chosen, rejected)
        # Both answers begin with the prompt.
        start -= isinstance(chosen, str) and chosen[:start].endswith(" ")
        return answered(self.tokenizer, row, chosen[:start], chosen[start:], rejected[start:])
