"""Measures the published model and each stage's export on the test data."""

from collections.abc import Mapping
from pathlib import Path

import corpus
import torch
from torch.nn import functional
from transformers import DataCollatorForSeq2Seq, PreTrainedModel, PreTrainedTokenizerBase, pipeline

import stagewise

_PAIRS_IN_A_BATCH = 8
_FUNCTIONS = ("inventory.count_items(shelf)", "mail.is_spam(message)")


def _answer_losses(model: PreTrainedModel, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Of each row's answer, summed over its tokens."""
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
    losses = functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="none")
    return losses.view(len(logits), -1).sum(1)


def _reward(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pairs: list[dict[str, str]]) -> float:
    """Of the most likely answers."""
    inputs = tokenizer([pair["prompt"] for pair in pairs], padding=True, padding_side="left", return_tensors="pt")
    whole = model.generate(**inputs, do_sample=False, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id)
    answers = tokenizer.batch_decode(whole[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return sum(corpus.shared_words(answers, [pair["chosen"] for pair in pairs])) / len(pairs)


@torch.no_grad()
def _scores(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tokens: str) -> dict[str, float]:
    text = DataCollatorForSeq2Seq(tokenizer)(list(corpus.text(tokens, "test")))
    pairs = corpus.preferences(tokens, "test").to_list()
    answer_loss = answer_tokens = right = 0.0
    for start in range(0, len(pairs), _PAIRS_IN_A_BATCH):
        some = pairs[start : start + _PAIRS_IN_A_BATCH]
        rows = [
            {"prompt": pair["prompt"], "completion": pair[side]} for side in ("chosen", "rejected") for pair in some
        ]
        batch = stagewise.Chat(tokenizer)(rows)
        chosen, rejected = _answer_losses(model, batch).chunk(2)
        answer_loss += chosen.sum().item()
        answer_tokens += (batch["labels"][: len(chosen)] >= 0).sum().item()
        right += (chosen < rejected).sum().item()
    return {
        "text": model(**text).loss.item(),
        "answers": answer_loss / answer_tokens,
        "right": right / len(pairs),
        "reward": _reward(model, tokenizer, pairs),
    }


def measure(out: Path, tokens: str, original: PreTrainedModel, stages: Mapping[str, str]) -> dict[str, float]:
    pipelines = {name: pipeline("text-generation", folder, device="cpu") for name, folder in stages.items()}
    tokenizer = next(iter(pipelines.values())).tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    pipelines = {"original": pipeline("text-generation", original, tokenizer=tokenizer, device="cpu"), **pipelines}
    metrics, lines = {}, []
    for name, generate in pipelines.items():
        metrics.update({f"{name}/{key}": value for key, value in _scores(generate.model, tokenizer, tokens).items()})
        for function in _FUNCTIONS:
            (answer,) = generate(
                corpus.prompt_for(function), do_sample=False, max_new_tokens=20, return_full_text=False
            )
            lines.append(f"{name}: {function}: {answer['generated_text']!r}\n")
    (out / "answers.txt").write_text("".join(lines), encoding="utf-8")
    return metrics
