"""Makes all data from the Python that runs it: text from its help, and instructions from its standard library."""

import ast
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import datasets
from transformers import PreTrainedTokenizerBase

CONTEXT = 128
FILES = 4
_MAX_TOKENS = 56  # of a prompt with its answer
_HELD_OUT = {"validation": 32, "test": 96}  # functions
_HELD_OUT_WINDOWS = 12

Row = dict[str, list[int]]


def prompt_for(signature: str) -> str:
    return f"Function: {signature}\nIn one line, what does it do?\nAnswer:"


def _split_of(number: int) -> str:
    return {3: "validation", 7: "test"}.get(number % 10, "training")


def _windows(split: str, tokenizer: PreTrainedTokenizerBase) -> list[Row]:
    # Many topics quote each other. Each paragraph is kept once, so that none is both trained and tested on.
    paragraphs = dict.fromkeys(" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    own = [paragraph for number, paragraph in enumerate(paragraphs) if _split_of(number // 10) == split]
    tokens = tokenizer("\n".join(own), verbose=False).input_ids
    windows = [tokens[start : start + CONTEXT] for start in range(0, len(tokens) - CONTEXT, CONTEXT)]
    random.Random(0).shuffle(windows)
    return [{"input_ids": window, "labels": window} for window in windows]


def _documented(file: Path) -> Iterator[tuple[str, str]]:
    """Each public function's signature, with the first line of its docstring if that is a sentence."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            summary = (ast.get_docstring(node) or "").partition("\n")[0]
            if summary.endswith(".") and summary[0].isupper():
                names = ", ".join(argument.arg for argument in node.args.args if argument.arg != "self")
                yield f"{file.stem}.{node.name}({names})", summary


def _pairs(split: str, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, str]]:
    """A function's own line is chosen. Rejected is that of another in its module, of about the same length."""
    pairs = []
    for number, file in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))):
        summaries = dict(_documented(file)) if _split_of(number) == split else {}
        for signature, summary in summaries.items():
            if others := sorted(set(summaries.values()) - {summary}):
                prompt, wrong = prompt_for(signature), min(others, key=lambda other: abs(len(other) - len(summary)))
                if all(len(tokenizer(f"{prompt} {line}").input_ids) < _MAX_TOKENS for line in (summary, wrong)):
                    pairs.append({"prompt": prompt, "chosen": f" {summary}", "rejected": f" {wrong}"})
    random.Random(0).shuffle(pairs)
    return pairs[: _HELD_OUT.get(split)]


def tokenise(out: Path, tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    datasets.disable_progress_bars()
    sizes = {}
    for split in ("training", *_HELD_OUT):
        windows = datasets.Dataset.from_list(_windows(split, tokenizer))
        if split in _HELD_OUT:
            windows = windows.take(_HELD_OUT_WINDOWS)
        for number in range(FILES):
            windows.shard(FILES, number).to_json(out / f"text-{split}-{number}.jsonl")
        pairs = datasets.Dataset.from_list(_pairs(split, tokenizer))
        pairs.save_to_disk(out / f"pairs-{split}")
        if split == "training":
            sizes = {"windows": len(windows), "functions": len(pairs)}
    return sizes


def text(folder: str, split: str) -> datasets.IterableDataset:
    files = sorted(str(file) for file in Path(folder).glob(f"text-{split}-*.jsonl"))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    return stream.shuffle(seed=0, buffer_size=64) if split == "training" else stream


def preferences(folder: str, split: str) -> datasets.Dataset:
    return datasets.load_from_disk(f"{folder}/pairs-{split}")


def instructions(folder: str, split: str) -> datasets.Dataset:
    return preferences(folder, split).rename_column("chosen", "completion")


def shared_words(completions: list[str], chosen: list[str], **_: object) -> list[float]:
    """The reward: the F1 score of the words in an answer, against those of the function's own docstring line."""
    words = [[set(re.findall(r"\w+", line.lower())) for line in pair] for pair in zip(completions, chosen, strict=True)]
    return [2 * len(answer & own) / (len(answer) + len(own)) for answer, own in words]
