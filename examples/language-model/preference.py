"""Direct preference optimisation (Rafailov et al., 2023), as a collator and a loss."""

from collections.abc import Mapping

import torch
from corpus import Row
from torch import Tensor, nn
from torch.nn import functional
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase
from transformers.modeling_outputs import CausalLMOutput

Batch = dict[str, Tensor]


class PairCollator:
    """The chosen rows, and after them the rejected ones: as the model's inputs, and with labels as the target."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pad = DataCollatorForSeq2Seq(tokenizer)

    def __call__(self, pairs: list[dict[str, Row]]) -> tuple[Batch, Batch]:
        batch = dict(self.pad([pair[side] for side in ("chosen", "rejected") for pair in pairs]))
        return without_labels(batch), batch


def without_labels(batch: Mapping[str, Tensor]) -> Batch:
    return {name: value for name, value in batch.items() if name != "labels"}


def log_likelihoods(logits: Tensor, labels: Tensor) -> Tensor:
    """Of each row's labelled tokens together. Each position predicts the token after it."""
    targets = labels[:, 1:]
    losses = functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="none")
    return -losses.view_as(targets).sum(dim=1)


class DirectPreferenceLoss(nn.Module):
    """Falls below log 2 as the model favours the chosen answers more than the reference does."""

    def __init__(self, reference: nn.Module, beta: float) -> None:
        super().__init__()
        self.reference = reference
        self.beta = beta

    def forward(self, output: CausalLMOutput, batch: Batch) -> Tensor:
        with torch.no_grad():
            before = log_likelihoods(self.reference(**without_labels(batch)).logits, batch["labels"])
        chosen, rejected = (log_likelihoods(output.logits, batch["labels"]) - before).chunk(2)
        return -functional.logsigmoid(self.beta * (chosen - rejected)).mean()
