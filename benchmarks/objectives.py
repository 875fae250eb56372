"""What the loss of a whole batch costs, and DPO and GRPO beside TRL's trainers."""

import atexit
import contextlib
import io
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from benchmarks.measuring import BIN, CHECKOUT, DEVICE, Row, interleaved, plan_of, ratio_row, run, runner_for
from benchmarks.subjects import peak_memory
from stagewise.runtime import devices

_MICRO_BATCH, _MICRO_BATCHES = 8, 64
_WARM_UP = 2  # steps, which include the stage's checks
_STEP_ENDS: list[float] = []


class Towers(nn.Module):
    """Its activations are far larger than its weights and outputs. With `label`, it notes the memory that it adds."""

    def __init__(self, positions: int, width: int, label: str | None = None) -> None:
        super().__init__()
        self.stem, self.positions = nn.Linear(32, width), nn.Parameter(torch.randn(positions, 1))
        self.layers = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(width, width), nn.GELU())))
        peak = torch.cuda.max_memory_allocated if DEVICE == "cuda" else peak_memory
        before = peak()
        if label:
            atexit.register(lambda: Path(label).write_text(str(peak() - before)))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(self.stem(inputs)[:, None] * self.positions).mean(1)


def contrastive(output: Tensor, _: Tensor) -> Tensor:
    left, right = output.chunk(2, dim=1)
    return nn.functional.cross_entropy(left @ right.T, torch.arange(len(output), device=output.device))


def _note_step_end() -> None:
    devices.wait()
    _STEP_ENDS.append(time.perf_counter())


class Clock(Callback):
    def on_before_optimizer_step(self, *_: Any) -> None:
        _note_step_end()

    def on_train_end(self, *_: Any) -> None:
        Path("seconds").write_text(str(_seconds_per_step()))


def _seconds_per_step() -> float:
    timed = _STEP_ENDS[_WARM_UP - 1 :]
    _STEP_ENDS.clear()
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def _timed(config: dict[str, Any]) -> float:
    shutil.rmtree("results", ignore_errors=True)
    (stage,) = plan_of({**config, "callbacks": [f"{__name__}.Clock"]}).stages
    runner_for(stage).train()
    return float(Path("seconds").read_text())


def _towers(micro_batches: int, steps: int, *, is_whole: bool, **model: Any) -> dict[str, Any]:
    size = micro_batches * _MICRO_BATCH
    return {
        "model": {"_target_": f"{__name__}.Towers", **model},
        "data": {"_target_": "benchmarks.subjects.points", "count": 4096, "splits": {"validation": None, "test": None}},
        "loader": {"batch_size": size, "micro_batch_size": _MICRO_BATCH, "whole_batch_loss": is_whole},
        "loss": f"{__name__}.contrastive",
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.01},
        "resources": {"gpus": int(DEVICE == "cuda")},
        "stages": [{"name": "a", "steps": steps}],
    }


def _run_job(config: dict[str, Any]) -> None:
    """In a process of its own, with the allocator's settings that its stage gets."""
    shutil.rmtree("results", ignore_errors=True)
    plan_of(config)
    run(BIN / "snakemake", "train_a", "-s", CHECKOUT / "Snakefile", "--cores", "2")


def _added_memory(micro_batches: int) -> int:
    _run_job(_towers(micro_batches, 1, is_whole=True, positions=16384, width=32, label="added"))
    return int(Path("added").read_text()) // 10**6


def _seconds_in_job(config: dict[str, Any]) -> float:
    _run_job({**config, "callbacks": [f"{__name__}.Clock"]})
    return float(Path("seconds").read_text())


def tokenizer() -> Any:
    """Of numbers as words, as many as GPT-2 has tokens. It needs no download."""
    import tokenizers
    import transformers

    words = {word: at for at, word in enumerate(["Count", "from", ":", *map(str, range(50253)), "<end>"])}
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="<end>", pad_token="<end>")


def llama() -> Any:
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50257, eos_token_id=50256, **sizes))


def pairs() -> list[dict[str, str]]:
    return [{"prompt": f"Count from {n}:", "chosen": f" {n + 1}" * 16, "rejected": f" {n}" * 16} for n in range(64)]


def length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(completion)) for completion in completions]


def _ours(objective: dict[str, Any], steps: int) -> float:
    config = {
        "model": f"{__name__}.llama",
        "data": {"_target_": f"{__name__}.pairs", "splits": {"validation": None, "test": None}},
        "loader": {"batch_size": 2},
        "objective": {**objective, "tokenizer": {"_target_": f"{__name__}.tokenizer"}},
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-5, "fused": True},
        "trainer": {"gradient_clip_val": 1.0},
        "resources": {"gpus": int(DEVICE == "cuda")},
        "stages": [{"name": "a", "steps": steps}],
    }
    return 1 / _timed(config)


def _theirs(name: str, steps: int) -> float:
    import datasets
    import transformers
    import trl

    class TheirClock(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            _note_step_end()

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 50}
    shared = {
        "output_dir": "trl",
        "max_steps": steps,
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        **quiet,
    }
    parts = {
        "train_dataset": datasets.Dataset.from_list(pairs()),
        "processing_class": tokenizer(),
        "callbacks": [TheirClock()],
    }
    datasets.disable_progress_bars()
    if name == "DPO":
        trainer = trl.DPOTrainer(llama(), llama(), trl.DPOConfig(per_device_train_batch_size=2, **shared), **parts)
    else:
        arguments = trl.GRPOConfig(per_device_train_batch_size=8, num_generations=4, max_completion_length=16, **shared)
        trainer = trl.GRPOTrainer(llama(), [length], arguments, **parts)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return 1 / _seconds_per_step()


def rows() -> Iterator[Row]:
    sizes = interleaved({str(count): partial(_added_memory, count) for count in (_MICRO_BATCHES, 1)}, 5)
    what = f"Memory that the whole batch's loss adds, with {_MICRO_BATCHES} micro-batches"
    yield ratio_row(what, "one micro-batch", *sizes.values(), "MB", "≤ 1.2")
    configs = {
        str(is_whole): _towers(_MICRO_BATCHES, 5, is_whole=is_whole, positions=64, width=256)
        for is_whole in (True, False)
    }
    times = interleaved({name: partial(_seconds_in_job, config) for name, config in configs.items()}, 5)
    yield ratio_row("Its time for a step", "plain accumulation", *times.values(), "s", "≤ 1.45")
    objectives = {"DPO": {}, "GRPO": {"rewards": [f"{__name__}.length"], "generations": 4, "max_new_tokens": 16}}
    for name, arguments in objectives.items():
        contestants = {
            "ours": partial(_ours, {"_target_": f"stagewise.{name}", **arguments}, 10),
            "theirs": partial(_theirs, name, 10),
        }
        yield ratio_row(
            f"Steps a second of `{name}`", "TRL's trainer", *interleaved(contestants, 5).values(), "steps/s", "≥ 1.0"
        )
