"""Converting, inspecting and loading."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.measuring import BIN, Row, interleaved, ratio_row, run, seconds, verdict

_THEIRS = """
import sys, torch, safetensors.torch
safetensors.torch.save_file(torch.load(sys.argv[1])["state_dict"], sys.argv[2])
"""
# A child's own peak, which getrusage would take over from the process that started it.
_PEAK = "peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024 / 1e6\n"
_CONVERT = f"{_PEAK}import sys, stagewise.cli.main as m; m.app(sys.argv[1:], standalone_mode=False); print(peak())"
_LOAD = f"""{_PEAK}
from benchmarks.subjects import Large
from stagewise import load_weights
model = Large(1024)
before = peak()
load_weights(model, "large.ckpt")
print(peak() - before)
"""


def _write(path: str, tensors: int, elements: int) -> None:
    """Half weights and half optimizer state."""
    weights, moments = ([torch.empty(elements) for _ in range(tensors)] for _ in range(2))
    checkpoint = {"state_dict": {f"weights.{n}": w for n, w in enumerate(weights)}, "optimizer_states": moments}
    if elements <= 1 << 20:
        for tensor in (*weights, *moments):
            tensor.uniform_()
        torch.save(checkpoint, path)
    else:  # as holes in the file, which read as zeros
        with torch.serialization.skip_data():
            torch.save(checkpoint, path)
    os.sync()


def _timed(*words: object) -> float:
    Path("out.safetensors").unlink(missing_ok=True)
    os.sync()
    return seconds(lambda: run(*words))


def _peak(source: str) -> float:
    return float(run(sys.executable, "-c", _CONVERT, "convert", source, "out.safetensors").split("\n")[1])


def rows() -> Iterator[Row]:
    _write("tiny.ckpt", 2, 4)
    _write("large.ckpt", 256, 1 << 20)
    run(BIN / "stagewise", "convert", "large.ckpt", "result.safetensors")
    times = interleaved(
        {
            "ours": lambda: _timed(BIN / "stagewise", "convert", "large.ckpt", "out.safetensors"),
            "theirs": lambda: _timed(sys.executable, "-c", _THEIRS, "large.ckpt", "out.safetensors"),
            "cp": lambda: _timed("cp", "result.safetensors", "out.safetensors"),
        },
        5,
    )
    what = "Converting a 2 GiB checkpoint, whole command"
    yield ratio_row(what, "`torch.load`, then `save_file`", times["ours"], times["theirs"], "s", "≤ 0.5")
    yield ratio_row("", "`cp` of the result, which syncs nothing", times["ours"], times["cp"], "s")
    _write("huge.ckpt", 256, 10 << 20)
    tiny = _peak("tiny.ckpt")
    for what, source in (("Its peak memory", "large.ckpt"), ("The same at 20 GiB", "huge.ckpt")):
        peak = _peak(source)
        yield (
            what,
            "a tiny file",
            f"{peak - tiny:+.0f} MB",
            f"{peak:.0f}, {tiny:.0f} MB",
            verdict(peak - tiny, "≤ 200 MB"),
        )
    sizes = {name: lambda name=name: _timed(BIN / "stagewise", "inspect", name) for name in ("large.ckpt", "tiny.ckpt")}
    yield ratio_row("`stagewise inspect`, 2 GiB", "a tiny file", *interleaved(sizes, 31).values(), "s", "≤ 1.2")
    added = [float(run(sys.executable, "-c", _LOAD).split()[0]) for _ in range(3)]
    yield ratio_row("Memory added by loading weights", "the model's size", added, [2**30 / 1e6] * 3, "MB", "≤ 1.2")
