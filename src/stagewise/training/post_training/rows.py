"""Turns rows of text or of messages into tokens, and scores a model on them. The columns are those of TRL."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stagewise.errors import StagewiseError, some_of

IGNORED = -100
"""A label that counts in no loss."""

Row = Mapping[str, Any]
Text = str | list[dict[str, Any]]
"""Plain text, or messages that each have a `role` and a `content`."""


def row_error(row: object, problem: str) -> StagewiseError:
    short = reprlib.Repr()
    short.maxstring, short.maxlist = 60, 3
    return StagewiseError(f"The row {short.repr(row)} {problem}")


def column(row: Row, name: str) -> Any:
    """Return a column that holds text or messages."""
    if not isinstance(row, Mapping):
        raise row_error(row, f'is a {type(row).__name__}, but must be a mapping with the column "{name}".')
    if (value := row.get(name)) is None:
        raise row_error(
            row, f'has no "{name}". Its columns are: {some_of(key for key in row if row[key] is not None)}.'
        )
    are_messages = isinstance(value, list) and value and all(map(_is_message, value))
    if not (isinstance(value, str) or are_messages):
        raise row_error(row, f'has a "{name}" that is neither text nor a list of messages with a role and a content.')
    return value


def _is_message(value: Any) -> bool:
    has_body = isinstance(value, Mapping) and (value.get("content") is not None or bool(value.get("tool_calls")))
    return has_body and "role" in value


def tokens_of(tokenizer: Any, row: Row, text: Text, *, is_prompt: bool = False) -> list[int]:
    """Messages go through the chat template. As a prompt, they end with the start of the assistant's turn."""
    if isinstance(text, str):
        return list(tokenizer(text).input_ids)
    if not getattr(tokenizer, "chat_template", None):
        raise row_error(
            row,
            "holds messages, but the tokenizer has no chat template. Use an instruction-tuned model's tokenizer, "
            "or give this one a chat_template.",
        )
    options = {"tools": row.get("tools") or None, **(row.get("chat_template_kwargs") or {})}
    return list(
        tokenizer.apply_chat_template(text, add_generation_prompt=is_prompt, return_dict=True, **options)["input_ids"]
    )


def shared_length(*sequences: Sequence[Any]) -> int:
    """The length of their common start."""
    items = enumerate(zip(*sequences, strict=False))
    return next((at for at, (first, *others) in items if any(one != first for one in others)), min(map(len, sequences)))


def answered(tokenizer: Any, row: Row, prompt: Any, *answers: Any) -> list[dict[str, list[int]]]:
    """Return the prompt with each answer, as `input_ids`, and as `labels` that leave out the prompt."""
    if any(isinstance(answer, str) != isinstance(prompt, str) for answer in answers):
        raise row_error(row, "mixes plain text with messages. Write the prompt and its answers in one form.")
    if not isinstance(prompt, str) and not all(any(one["role"] == "assistant" for one in each) for each in answers):
        raise row_error(row, 'has an answer without a message of the role "assistant".')
    end = tokenizer.eos_token
    wholes = [
        tokens_of(tokenizer, row, prompt + (answer.removesuffix(end) + end if isinstance(answer, str) else answer))
        for answer in answers
    ]
    start = shared_length(tokens_of(tokenizer, row, prompt, is_prompt=True), *wholes)  # a token may span the border
    return [{"input_ids": whole, "labels": [IGNORED] * start + whole[start:]} for whole in wholes]


def padded(samples: Sequence[Mapping[str, list[int]]], tokenizer: Any, side: str = "right") -> dict[str, Tensor]:
    """Return a batch with the samples' keys, and an `attention_mask`."""
    padding = {"input_ids": tokenizer.pad_token_id or 0, "labels": IGNORED, "attention_mask": 0}
    masked = [{**sample, "attention_mask": [1] * len(sample["input_ids"])} for sample in samples]
    return {
        key: pad_sequence([torch.tensor(one[key]) for one in masked], True, padding[key], side) for key in masked[0]
    }


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Of each token, under the logits at its position. It is 0 for an ignored one."""
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten(), reduction="none")
    return -losses.view_as(tokens)
