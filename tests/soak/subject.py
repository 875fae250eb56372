"""The run that is disturbed, and all that must come out the same."""

import json
from pathlib import Path

from harness import ACCURACY, config, result, scheduler

STAGES = ("base", "left", "right", "soup")


def settings(steps, processes, has_range=False):
    """A task, a rollback, a branch from the end and one from a step, an average, a gate, and exports."""
    stages = [
        {"name": "base", "steps": 2 * steps, "require": {"loss": "< 100"}, "resources": {"processes": processes}},
        {"name": "left", "steps": steps, "select": "best", "data": {"bad": []}, "trainer": {"strategy": "zero"}},
        {
            "name": "right",
            "parent": f"base@{steps}",
            "steps": steps,
            "data": {"bad": []},
            "resources": {"processes": 1},
        },
        {
            "name": "soup",
            "parent": "right",
            "average": ["left", "right"],
            "steps": steps,
            "evaluations": {"again": {"batch_size": 3}},
            "export": {"dtype": "float16", "predictions": ["test"]},
        },
    ]
    return config(
        model="mishaps.Unbounded",
        data={"_target_": "mishaps.Spoiled", "bad": [8 * steps + 30], "count": 32 * steps},
        loader={"micro_batch_size": 2, "shuffle": False},
        scheduler=scheduler("ExponentialLR", gamma=0.99),
        metrics=ACCURACY,
        ema={"decay": 0.9},
        callbacks=["toys.Slow"],
        recovery={"back_steps": 5, "skip_steps": 8},
        checkpoint={"every_steps": 4},
        validation={"every_steps": 5},
        tasks={"digest": {"shell": "sha256sum < ${result:soup}/model.safetensors > ${out}/digest"}},
        stages=stages,
        resources={"nodes": {"min": 1, "max": 2} if has_range else 1},
    )


def outcome():
    root = Path("results/toy")
    found = {name: result(root / name) for name in STAGES}
    found["skipped"] = json.loads((root / "base/stage.json").read_text())["skipped"]
    assert found["skipped"]
    for file in ("*/validation.json", "*/test.json", "*/evaluation-*.json"):
        found |= {str(path): json.loads(path.read_text())["metrics"] for path in root.glob(file)}
    for file in ("*/model.safetensors", "*/predictions-*.csv", "soup/export/*", "digest/digest"):
        found |= {str(path): path.read_bytes() for path in root.glob(file)}
    return found


def compare(found, expected):
    different = sorted(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name))
    assert not different, f"In {Path.cwd()}, these differ from the undisturbed run: {different}"
