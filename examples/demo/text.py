"""The text of Python's built-in help topics, as windows of bytes. It ships with Python."""

from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.utils.data import Dataset

_PARAGRAPHS_IN_A_RUN = 10


def split_text(split: str) -> bytes:
    """Of every twenty runs of paragraphs, one is for validation and one for the test."""
    # Many topics quote each other. Each paragraph is kept once, so that none is both trained and tested on.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    held_out = {7: "validation", 17: "test"}
    own = [
        paragraph
        for number, paragraph in enumerate(paragraphs)
        if held_out.get(number // _PARAGRAPHS_IN_A_RUN % 20, "training") == split
    ]
    return "\n\n".join(own).encode()


class HelpText(Dataset[tuple[Tensor, Tensor]]):
    """A window of `context` bytes, and the byte that follows each of them."""

    def __init__(self, split: str, context: int) -> None:
        self.text = torch.tensor(list(split_text(split)))
        self.context = context
        self.stride = 1 if split == "training" else context  # evaluation predicts each byte once

    def __len__(self) -> int:
        return (len(self.text) - self.context - 1) // self.stride + 1

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.text[index * self.stride :][: self.context + 1]
        return window[:-1], window[1:]
