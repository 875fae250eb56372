"""The last task: fits loss = scale * steps ** -exponent to the cooled-down models, and draws it."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def _read(files: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    evaluations = [json.loads(Path(file).read_text()) for file in files]
    return np.array([one["step"] for one in evaluations]), np.array([one["metrics"]["loss"] for one in evaluations])


def fit_and_draw(out: Path, cooled: Sequence[str], constant: Sequence[str]) -> dict[str, float]:
    """`cooled` and `constant` are evaluations: at the end of each branch, and where it has left the base run."""
    steps, losses = _read(cooled)
    fork_steps, fork_losses = _read(constant)
    log_steps = np.column_stack([np.ones(len(steps)), np.log(steps)])
    (log_scale, slope), *_ = np.linalg.lstsq(log_steps, np.log(losses))

    def law(at: np.ndarray) -> np.ndarray:
        return np.exp(log_scale) * at**slope

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(fork_steps, fork_losses, "o-", color="#9aa1ac", label="base, at a constant rate")
    axes.plot([fork_steps, steps], [fork_losses, losses], ":", color="#9aa1ac")
    span = np.geomspace(0.9 * steps.min(), 1.1 * steps.max())
    axes.plot(span, law(span), color="#e0691b", label=f"{np.exp(log_scale):.2f} · steps$^{{{slope:.3f}}}$")
    axes.plot(steps, losses, "o", color="#2563c9", label="after a cool-down")
    axes.set(xscale="log", xlabel="steps", ylabel="validation loss, in nats a byte")
    axes.set_xticks(steps, labels=[f"{step:,}" for step in steps])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(out / "law.png", dpi=110)
    return {"exponent": -slope, "scale": np.exp(log_scale), "largest_error": np.abs(law(steps) - losses).max()}
