"""Python's built-in help topics as GPT-2's tokens, and their perplexity."""

from pydoc_data.topics import topics

import torch
import torchmetrics.text
from torch import Tensor
from torch.utils.data import Dataset
from transformers import AutoTokenizer

_PARAGRAPHS_IN_A_RUN = 10


class HelpText(Dataset[dict[str, Tensor]]):
    """Windows of `context` tokens. Of every twenty runs of paragraphs, one is for validation and one for the test."""

    def __init__(self, split: str, tokenizer: str, context: int) -> None:
        # Many topics quote each other. Each paragraph is kept once, so that none is both trained and tested on.
        paragraphs = dict.fromkeys(
            " ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")
        )
        held_out = {7: "validation", 17: "test"}
        own = [
            paragraph
            for number, paragraph in enumerate(paragraphs)
            if held_out.get(number // _PARAGRAPHS_IN_A_RUN % 20, "training") == split
        ]
        tokens = torch.tensor(AutoTokenizer.from_pretrained(tokenizer)("\n".join(own), verbose=False).input_ids)
        self.windows = tokens.unfold(0, context, context)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"input_ids": self.windows[index], "labels": self.windows[index]}


class Perplexity(torchmetrics.text.Perplexity):
    def update(self, logits: Tensor, labels: Tensor) -> None:
        """Each position predicts the token after it."""
        super().update(logits[:, :-1].float(), labels[:, 1:])
