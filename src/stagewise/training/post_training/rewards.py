"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.config.instantiate import locate
from stagewise.errors import StagewiseError
from stagewise.provenance import watching
from stagewise.training.post_training.rows import Row, Text, padded, row_error, tokens_of


class RewardModel:
    """A sequence classifier as a reward function: its first logit for the prompt with the completion."""

    def __init__(self, model: Any) -> None:
        import transformers

        self.model = model.eval().requires_grad_(False)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id  # by which it finds the last token

    @torch.no_grad()
    def __call__(self, prompts: list[Text], completions: list[Any]) -> Any:
        wholes = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        samples = [
            self.tokenizer(whole, add_special_tokens=False).input_ids
            if isinstance(whole, str)
            else tokens_of(self.tokenizer, {"prompt": prompt}, whole)
            for prompt, whole in zip(prompts, wholes, strict=True)
        ]
        inputs = padded([{"input_ids": tokens} for tokens in samples], self.tokenizer)
        return self.model(**{key: value.to(self.model.device) for key, value in inputs.items()}).logits[:, 0]


def reward_functions(entries: Any) -> dict[str, Callable[..., Any]]:
    """Return the functions by their names. Each entry is a callable, its dotted name, or a reward model."""
    functions: dict[str, Callable[..., Any]] = {}
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if isinstance(entry, str):
            watching.note("root", entry)  # so that an edit to it outdates the stage
        function = locate(entry) if isinstance(entry, str) else entry
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        if hasattr(function, "name_or_path"):
            name, function = Path(function.name_or_path).name, RewardModel(function)
        functions[f"{name}_{len(functions)}" if name in functions else name] = function
    if not functions:
        raise StagewiseError(
            "The objective has no `rewards`. List at least one function, as in rewards: [mine.is_correct]."
        )
    return functions


def rewards_of(
    name: str,
    function: Callable[..., Any],
    rows: Sequence[Row],
    texts: list[str],
    tokens: list[list[int]],
    device: torch.device,
) -> Tensor:
    """Return a reward for each completion, and NaN where the function has returned None. `rows` has each one's row."""
    if isinstance(function, RewardModel):
        function.model.to(device)
    prompts = [row["prompt"] for row in rows]
    completions = [
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    names = dict.fromkeys(key for row in rows for key in row if key not in ("prompt", "completion", "completion_ids"))
    columns = {key: [row.get(key) for row in rows] for key in names}
    arguments = {**columns, "prompts": prompts, "completions": completions, "completion_ids": tokens}
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and parameter.name not in arguments:
            raise row_error(rows[0], f'has no "{parameter.name}", which the reward function {name} takes.')
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        arguments = {one.name: arguments[one.name] for one in parameters if one.name in arguments}
    returned = function(**copy.deepcopy(arguments))  # it may change them
    returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
    rewards = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(rewards, list | tuple) or len(rewards) != len(rows):
        found = f"{len(rewards)} values" if isinstance(rewards, list | tuple) else f"a {type(rewards).__name__}"
        raise StagewiseError(
            f"The reward function {name} returned {found} for {len(rows)} completions. Return one for each."
        )
    for row, reward in zip(rows, rewards, strict=True):
        if not (reward is None or (hasattr(reward, "__float__") and math.isfinite(reward))):
            raise row_error(row, f"got {reward!r} from the reward function {name}. Return a finite number, or None.")
    return torch.tensor([math.nan if reward is None else float(reward) for reward in rewards], dtype=torch.float32)
