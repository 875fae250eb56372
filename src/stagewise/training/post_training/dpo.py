"""Direct preference optimization (Rafailov et al., 2023). To change it, copy this file and name your class instead."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import StagewiseError
from stagewise.training.model.starting_weights import StartingWeights
from stagewise.training.post_training.rows import (
    IGNORED,
    Row,
    answered,
    column,
    padded,
    shared_length,
)


class DPO(nn.Module):
    """Makes the model favour each row's `chosen` answer over its `rejected` one, more than the reference does."""

    takes_rows = True
    without_dropout = True  # so that the model differs from the reference only by its weights

    def __init__(self, tokenizer: Any, beta: float = 0.1, reference: nn.Module | None = None) -> None:
        super().__init__()
        if beta <= 0:
            raise StagewiseError(f"DPO learns nothing with a beta of {beta}. Write a number above 0.")
        self.tokenizer = tokenizer
        self.beta = beta
        self.reference = StartingWeights() if reference is None else reference

    def forward(self, model: nn.Module, rows: list[Row]) -> dict[str, Any]:
        chosen, rejected = zip(*map(self._pair, rows), strict=True)
        device = next(model.parameters()).device
        batch = padded([*chosen, *rejected], self.tokenizer)
        labels = batch.pop("labels")[:, 1:]
        inputs = {key: value.to(device) for key, value in batch.items()}
        is_answer = labels != IGNORED
        places, tokens = tuple(at.to(device) for at in is_answer.nonzero(as_tuple=True)), labels[is_answer].to(device)
        lengths = is_answer.sum(1)

        def by_answer(of_tokens: Tensor) -> Tensor:
            return torch.stack([part.sum() for part in of_tokens.split(lengths.tolist())])

        reference = partial(self.reference, model) if isinstance(self.reference, StartingWeights) else self.reference
        with torch.no_grad():
            before = reference(**inputs).logits[places].float().log_softmax(1)
        now = model(**inputs).logits[places].float().log_softmax(1)
        with torch.no_grad():
            kl = (now - before).nan_to_num_().mul_(now.exp()).sum() / max(1, len(now))
        gains = by_answer((now.gather(1, tokens[:, None]) - before.gather(1, tokens[:, None]))[:, 0])
        chosen_rewards, rejected_rewards = (self.beta * gains).chunk(2)
        margins = chosen_rewards - rejected_rewards
        return {
            "loss": -nn.functional.logsigmoid(margins).mean(),
            "accuracy": (margins > 0).float().mean(),
            "reward/chosen": chosen_rewards.mean(),
            "reward/rejected": rejected_rewards.mean(),
            "kl": kl,
            "kl_count": len(now),
            "length": lengths.float().mean().item(),
            "token_count": int(batch["attention_mask"].sum()),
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
