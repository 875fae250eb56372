"""The collator for instruction tuning."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stagewise.training.post_training.rows import (
    IGNORED,
    Row,
    answered,
    column,
    padded,
    row_error,
    shared_length,
    tokens_of,
)


class Chat:
    """Collates rows with `messages`, or with a `prompt` and a `completion`. Only the answers get labels."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return padded([self._sample(row) for row in rows], self.tokenizer)

    def _sample(self, row: Row) -> dict[str, list[int]]:
        if "prompt" in row and row.get("messages") is None:
            return answered(self.tokenizer, row, column(row, "prompt"), column(row, "completion"))[0]
        messages = column(row, "messages")
        turns = (
            [] if isinstance(messages, str) else [at for at, one in enumerate(messages) if one["role"] == "assistant"]
        )
        if not turns or turns[0] == 0:
            raise row_error(row, "needs a message of the assistant, after one of the user or the system.")
        tokens = tokens_of(self.tokenizer, row, messages)
        labels = [IGNORED] * len(tokens)
        for at in turns:
            (turn,) = answered(self.tokenizer, row, messages[:at], [messages[at]])
            end = len(turn["input_ids"])
            if shared_length(turn["input_ids"], tokens) < end:
                raise row_error(
                    row,
                    "has an answer that the chat template writes differently once more messages follow. "
                    "Give each answer a row of its own, with a `prompt` and a `completion`.",
                )
            labels[:end] = [max(pair) for pair in zip(labels, turn["labels"], strict=False)]
        return {"input_ids": tokens, "labels": labels}
