"""What Stagewise adds to Snakemake's own time."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.measuring import BIN, CHECKOUT, Row, interleaved, ratio_row, run, seconds

ONE_RULE = 'rule all:\n    output: "done"\n    shell: "touch {output}"\n'
_RULE = """
rule {name}:
    input: {input}
    output: "results/{{seed}}/{name}"
    log: "results/{{seed}}/{name}.log"
    shell: "touch {{output}}"
"""
_INPUTS = {
    "train_a": None,
    "convert_a": "train_a",
    "validate_a": "convert_a",
    "train_b": "train_a",
    "convert_b": "train_b",
    "validate_b": "convert_b",
    "test_b": "convert_b",
}


def timed_snakemake(folder: Path, *words: object, says: str) -> float:
    output = []
    taken = seconds(lambda: output.append(run(BIN / "snakemake", "--cores", 2, *words, cwd=folder)))
    assert re.search(says, output[0]), output[0]
    return taken


def _sweep(jobs: int) -> dict[str, list[float]]:
    seeds, ours, theirs = -(-jobs // len(_INPUTS)), Path(f"ours-{jobs}"), Path(f"theirs-{jobs}")
    (ours / "config").mkdir(parents=True)
    config = yaml.safe_load((CHECKOUT / "config/config.yaml").read_text())
    stages = [{"name": "a", "steps": 10}, {"name": "b", "steps": 10}]
    (ours / "config/config.yaml").write_text(
        yaml.safe_dump({**config, "stages": stages, "sweep": {"seed": list(range(seeds))}})
    )
    theirs.mkdir()
    rules = [
        _RULE.format(name=name, input=[f"results/{{seed}}/{need}"] if need else []) for name, need in _INPUTS.items()
    ]
    every = f'rule all:\n    input: expand("results/{{seed}}/{{name}}", seed=range({seeds}), name={list(_INPUTS)})\n'
    (theirs / "Snakefile").write_text("".join([every, *rules]))
    total = seeds * len(_INPUTS) + 1
    contestants = {
        "ours": lambda: timed_snakemake(ours, "-n", "-s", CHECKOUT / "Snakefile", says=rf"total +{total + 2}\n"),
        "theirs": lambda: timed_snakemake(theirs, "-n", says=rf"total +{total}\n"),
    }
    return interleaved(contestants, 5 if jobs <= 1000 else 3)


def _search(trials: int, promoted: int = 100) -> dict[str, list[float]]:
    """Each trial has three jobs. The places, the two choices, the check and the report are one job each."""
    ours, theirs = Path("ours-search"), Path("theirs-search")
    (ours / "config").mkdir(parents=True)
    config = yaml.safe_load((CHECKOUT / "config/config.yaml").read_text())
    stages = [{"name": "a", "steps": 10, "promote": promoted}, {"name": "b", "steps": 10}]
    search = {"sweep": {"optimizer.lr": {"low": 1e-5, "high": 1e-1, "log": True}}, "search": {"trials": trials}}
    (ours / "config/config.yaml").write_text(yaml.safe_dump({**config, "stages": stages, **search}))
    theirs.mkdir()
    names = ["train_a", "convert_a", "validate_a"]
    rules = [
        _RULE.format(name=name, input=[f"results/{{seed}}/{_INPUTS[name]}"] if _INPUTS[name] else []) for name in names
    ]
    rules.append(_RULE.format(name="train_b", input=["results/{seed}/train_a"]))
    files = f'expand("results/{{seed}}/validate_a", seed=range({trials})), '
    files += f'expand("results/{{seed}}/train_b", seed=range({promoted + 4}))'
    (theirs / "Snakefile").write_text("".join([f"rule all:\n    input: {files}\n", *rules]))
    says = rf"total +{3 * trials + promoted + 5}\n"
    contestants = {
        "ours": lambda: timed_snakemake(ours, "-n", "-s", CHECKOUT / "Snakefile", says=says),
        "theirs": lambda: timed_snakemake(theirs, "-n", says=says),
    }
    return interleaved(contestants, 5)


def rows() -> Iterator[Row]:
    Path("Snakefile").write_text(ONE_RULE)
    run(BIN / "snakemake", "--cores", 2)
    idle = {
        name: lambda at=at: timed_snakemake(at, says="Nothing to be done")
        for name, at in (("ours", CHECKOUT), ("theirs", Path()))
    }
    what = "`snakemake` with nothing to do, the demo"
    yield ratio_row(what, "a one-rule Snakefile", *interleaved(idle, 9).values(), "s", "≤ 1.3")
    small, large = _sweep(1000), _sweep(10_000)
    yield ratio_row("Dry run of a 1,000-job sweep", "a plain Snakefile", *small.values(), "s", "≤ 2")
    yield ratio_row("Dry run of a 10,000-job sweep", "a plain Snakefile", *large.values(), "s", "≤ 1.5")
    yield ratio_row("", "its own 1,000 jobs", large["ours"], small["ours"][:3], "s", "≤ 10")
    search = _search(1000)
    yield ratio_row("Dry run of a search of 1,000 trials", "a plain Snakefile", *search.values(), "s", "≤ 1.5")
