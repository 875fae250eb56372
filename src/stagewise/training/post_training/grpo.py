"""Group relative policy optimization (Shao et al., 2024). To change it, copy this file and name your class instead."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import StagewiseError
from stagewise.patches.replacing import replaced
from stagewise.training.model.starting_weights import StartingWeights
from stagewise.training.parallel.sharded_tensors import is_sharded
from stagewise.training.post_training.rewards import reward_functions, rewards_of
from stagewise.training.post_training.rows import Row, column, log_probabilities, padded, tokens_of


class GRPO(nn.Module):
    """Samples several completions of each prompt, and makes those with a higher reward than their group more likely."""

    takes_rows = True
    without_dropout = True  # so that it scores completions with the model that has sampled them

    def __init__(
        self,
        tokenizer: Any,
        rewards: Any,
        generations: int = 8,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        beta: float = 0.0,
        reference: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if generations < 2:
            raise StagewiseError(
                f"GRPO compares the completions of a prompt, but generations is {generations}. Write 2 or more."
            )
        if temperature <= 0:
            raise StagewiseError(f"GRPO must sample, but temperature is {temperature}. Write a number above 0.")
        self.tokenizer = tokenizer
        self.rewards = reward_functions(rewards)
        self.generations = generations
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self.beta = beta
        self.reference = StartingWeights() if reference is None else reference

    def forward(self, model: nn.Module, prompts: list[Row]) -> dict[str, Any]:
        rows = [row for row in prompts for _ in range(self.generations)]
        inputs, completions, mask = self.sample(model, prompts)
        tokens = [one[:length] for one, length in zip(completions.tolist(), mask.sum(1).tolist(), strict=True)]
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        by_function = {
            name: rewards_of(name, function, rows, texts, tokens, mask.device)
            for name, function in self.rewards.items()
        }
        parts = torch.stack(list(by_function.values()))
        rewards = parts.nansum(0).masked_fill(parts.isnan().all(0), torch.nan)
        advantages = self.advantages(rewards.view(-1, self.generations)).view(-1, 1).to(mask.device)

        reference = partial(self.reference, model) if isinstance(self.reference, StartingWeights) else self.reference
        with torch.no_grad():
            before = self._log_probabilities(reference, inputs, completions) if self.beta else None
        now = self._log_probabilities(model, inputs, completions)
        gaps = torch.zeros_like(now) if before is None else (before - now) * mask
        kl = gaps.exp() - gaps - 1
        ratio = (now - now.detach()).exp()  # it is 1, with the gradient of the log-probability
        losses = ratio * (self.beta * kl - advantages) * mask
        logged = {"reward": rewards, **{f"reward/{name}": part for name, part in by_function.items() if len(parts) > 1}}
        count = sum(map(len, tokens))
        return {
            "loss": losses.sum() / count,
            "loss_count": count,
            "token_count": count,
            **{name: values.nanmean().nan_to_num() for name, values in logged.items()},
            **{f"{name}_count": (~values.isnan()).sum() for name, values in logged.items()},
            **({"kl": kl.sum() / count, "kl_count": count} if self.beta else {}),
            "length": count / len(rows),
            "generated_tokens": count / len(prompts),
            "texts": [
                {
                    "prompt": rows[at]["prompt"],
                    "completion": texts[at],
                    "reward": None if rewards[at].isnan() else rewards[at].item(),
                }
                for at in range(0, len(rows), self.generations)
            ],
        }

    @staticmethod
    def advantages(groups: Tensor) -> Tensor:
        """Standardize each group's rewards. A missing reward, and a group of equal ones, give 0."""
        is_known = ~groups.isnan()
        lowest = groups.nan_to_num(torch.inf).amin(1, keepdim=True)  # so that equal rewards cancel exactly
        centred = (groups - lowest - (groups - lowest).nanmean(1, keepdim=True)).nan_to_num()
        deviation = (centred.square().sum(1, keepdim=True) / (is_known.sum(1, keepdim=True) - 1).clamp(min=1)).sqrt()
        return centred / (deviation + 1e-4)

    @torch.no_grad()
    def sample(self, model: Any, prompts: list[Row]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return the model's inputs for prompts with completions, the completions, and which of their tokens count."""
        if any(map(is_sharded, model.parameters())):
            raise StagewiseError(
                "GRPO cannot generate under fsdp. Use trainer.strategy: zero, or an adapter under ddp."
            )
        samples = [
            {"input_ids": tokens_of(self.tokenizer, row, column(row, "prompt"), is_prompt=True)} for row in prompts
        ]
        device = next(model.parameters()).device
        inputs = {
            key: value.repeat_interleave(self.generations, 0).to(device)
            for key, value in padded(samples, self.tokenizer, side="left").items()
        }
        own_ends = model.generation_config.eos_token_id
        ends = sorted({self.tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])} - {None})
        with without_generation_settings(model):  # or the samples would come from another policy than the one trained
            whole = model.generate(
                **inputs,
                do_sample=True,
                top_k=0,
                temperature=float(self.temperature),
                max_new_tokens=self.max_new_tokens,
                eos_token_id=ends,
                pad_token_id=ends[0],
                use_cache=True,
            )
        torch.clear_autocast_cache()  # it holds copies of the weights that have no gradient
        completions = whole[:, inputs["input_ids"].shape[1] :]
        is_end = torch.isin(completions, torch.tensor(ends, device=device))
        mask = (is_end.cumsum(1) - is_end.long() == 0).long()  # up to the first end, inclusive
        attention = torch.cat([inputs["attention_mask"], mask], 1)
        positions = (attention.cumsum(1) - 1).clamp(min=0)
        return {"input_ids": whole, "attention_mask": attention, "position_ids": positions}, completions, mask

    def _log_probabilities(self, model: Any, inputs: dict[str, Tensor], completions: Tensor) -> Tensor:
        length = completions.shape[1]
        logits = model(**inputs, logits_to_keep=length + 1).logits[:, -length - 1 : -1]
        return log_probabilities(logits.float() / self.temperature, completions)


@contextmanager
def without_generation_settings(model: nn.Module) -> Iterator[None]:
    owners: list[Any] = [part for part in model.modules() if vars(part).get("generation_config")]
    with ExitStack() as patches:
        for owner in owners:
            patches.enter_context(replaced(owner, "generation_config", type(owner.generation_config)()))
        yield
