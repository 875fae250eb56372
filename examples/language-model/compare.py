"""Measures the published model and each stage's export on the test data. It needs nothing from Stagewise."""

from collections.abc import Mapping
from pathlib import Path

import corpus
import torch
from preference import PairCollator, log_likelihoods
from transformers import DataCollatorForSeq2Seq, PreTrainedModel, PreTrainedTokenizerBase, pipeline

_PAIRS_IN_A_BATCH = 8
_FUNCTIONS = ("inventory.count_items(shelf)", "mail.is_spam(message)")


@torch.no_grad()
def _scores(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tokens: str) -> dict[str, float]:
    text = DataCollatorForSeq2Seq(tokenizer)(list(corpus.text(tokens, "test")))
    pairs = corpus.preferences(tokens, "test").to_list()
    answer_loss = answer_tokens = right = 0.0
    for start in range(0, len(pairs), _PAIRS_IN_A_BATCH):
        inputs, batch = PairCollator(tokenizer)(pairs[start : start + _PAIRS_IN_A_BATCH])
        chosen, rejected = log_likelihoods(model(**inputs).logits, batch["labels"]).chunk(2)
        answer_loss -= chosen.sum().item()
        answer_tokens += (batch["labels"][: len(chosen)] != corpus.IGNORED).sum().item()
        right += (chosen > rejected).sum().item()
    return {"text": model(**text).loss.item(), "answers": answer_loss / answer_tokens, "right": right / len(pairs)}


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
