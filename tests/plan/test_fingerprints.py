from pathlib import Path

import pytest

from harness import ACCURACY, STORE, config, plan, scheduler
from stagewise import StagewiseError
from stagewise.jobs.graph import jobs_of

BASE = config(callbacks=None, stages=[{"name": "a", "steps": 5}, {"name": "b", "steps": 5}])


def fingerprints(**sections):
    return [stage.fingerprint for stage in plan(config(BASE, **sections)).stages]


@pytest.mark.parametrize(
    "sections",
    [
        {"name": "other"},
        {"stages": [{"name": "x", "until_step": 5}, {"name": "y", "until_step": 10, "handoff": "full"}]},
        {"resources": {"gpus": 2, "nodes": 2, "runtime": "4h", "slurm_partition": "x"}},
        {"loader": {"workers": 4, "micro_batch_size": 2, "shuffle": True}},
        {"trainer": {"compile": True, "accelerator": "cpu", "log_every_steps": 7, "precision": 32}},
        {"checkpoint": {"every_steps": 2, "keep_last": 9}, "validation": {"every_steps": 2, "batch_size": 3}},
        {"optimizer": {"lr": 0.01, "_target_": "torch.optim.AdamW"}, "seed": 0},
        {"metrics": ACCURACY, "vars": {"unused": 1}},
        {"data": {"_target_": "toys.Points", "splits": {"test": {"count": 3}}}},
        {"callbacks": ["lightning.pytorch.callbacks.LearningRateMonitor"]},
    ],
    ids=lambda sections: " ".join(sections),
)
def test_what_decides_no_weight_is_not_in_the_fingerprint(sections):
    assert fingerprints(**sections) == fingerprints()


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"version": "2"},
        {"steps": 6},
        {"model": {"width": 9}},
        {"data": {"noise": 0}},
        {"loader": {"batch_size": 4}},
        {"loader": {"shuffle": False}},
        {"loader": {"collate": "toys.summed"}},
        {"loss": {"label_smoothing": 0.1}},
        {"optimizer": {"lr": 0.1}},
        {"scheduler": scheduler("StepLR", step_size=1)},
        {"callbacks": ["toys.Journal"]},
        {"trainer": {"precision": "bf16"}},
        {"trainer": {"gradient_clip_val": 1}},
        {"trainer": {"matmul_precision": "high"}},
        {"trainable": []},
        {"frozen": ["head.*"]},
    ],
    ids=str,
)
def test_an_edit_changes_its_stage_and_those_after_it(change):
    a, b = BASE["stages"]
    before = fingerprints()
    late = fingerprints(stages=[a, {**b, **change}])
    assert (late[0] == before[0], late[1] == before[1]) == (True, False)
    assert not set(fingerprints(stages=[{**a, **change}, b])) & set(before)


def test_validation_counts_where_a_scheduler_watches_it():
    plateau = scheduler("ReduceLROnPlateau", monitor="val_loss")
    often, seldom = (fingerprints(scheduler=plateau, validation={"every_steps": n}) for n in (1, 2))
    assert often != seldom


def test_evaluation_has_a_fingerprint_of_its_own():
    before, after = (plan(config(BASE, **sections)).stages[0] for sections in ({}, {"test": {"batch_size": 3}}))
    assert before.evaluation("validation") == after.evaluation("validation")
    assert before.evaluation("test") != after.evaluation("test")


@pytest.mark.parametrize("size", [10, 2**21])
def test_tracked_files_count_by_content(size):
    Path("code").mkdir()
    Path("code/a.py").write_bytes(b"a" * size)
    before = fingerprints(track=["code"])
    Path("code/a.py").write_bytes(b"b" * size)
    assert fingerprints(track=["code"]) != before
    Path("code/a.py").write_bytes(b"a" * size)
    assert fingerprints(track=["code"]) == before


def test_a_tracked_path_that_matches_nothing_is_refused():
    with pytest.raises(StagewiseError, match=r'track\[0\] is "\*.csv", which matches no file'):
        fingerprints(track=["*.csv"])


PINNED = """
seed: 3
version: "1.10"
track: [tracked.txt]
model: {_target_: models.Net, width: 64, cfg: {größe: [1, 2.5, null, true]}}
data: {_target_: data.Images, size: 16, splits: {validation: {size: 20}}}
loader: {batch_size: 256, shuffle: false, collate: data.pad, rebuild_every_epochs: 2}
loss: torch.nn.CrossEntropyLoss
metrics: {accuracy: {_target_: torchmetrics.Accuracy, task: binary}}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, monitor: val_loss}
callbacks: [{_target_: callbacks.Anneal, rate: 0.5}]
trainer:
  {precision: bf16, matmul_precision: high, gradient_clip_val: 1, gradient_clip_algorithm: value, deterministic: true}
validation: {every_steps: 500, limit_batches: 20, batch_size: 8, precision: 32, inference_mode: false}
stages:
  - {name: a, until_step: 2000, trainable: ["head.*"]}
  - {name: b, epochs: 2, frozen: ["body.*"], handoff: weights}
  - name: c
    steps: 10
    handoff: none
    init: [{from: "stage:a", into: net, ignore: [x], optional: ["y.*"], strict: false}]
"""


def test_fingerprints_are_those_of_every_release():
    """They name users' folders. If this fails, an upgrade would train finished stages again."""
    Path("tracked.txt").write_text("text")
    stages = plan(PINNED).stages
    assert fingerprints() == ["0decdd8b4c2b3274", "9263611105781105"]
    assert [stage.fingerprint for stage in stages] == ["c9b62cb038b2b9c9", "d44633acf05f4657", "db79bff45f3f9fa4"]
    assert [stages[0].evaluation("validation"), stages[0].evaluation("test"), stages[0].lineage] == [
        "28fed835e9a600ee",
        "c4e7e0adf896bad0",
        "c24564433ac178fa",
    ]


PINNED_EXPERIMENT = """
model: models.Net
data: {_target_: stagewise.Table, path: a.csv, target: kind}
holdout: {validation: 0.2, test: 0.1, seed: 4}
blocks: {sizes: {columns: ["*_mm"], steps: [steps.Scale]}, target: {steps: stagewise.Labels}}
loader: {batch_size: 8}
losses:
  kind: {loss: torch.nn.CrossEntropyLoss, output: logits, target: 0}
  depth: {loss: torch.nn.L1Loss, weight: 0.5, each: [0.2, 0.8]}
metrics: {error: {metric: torchmetrics.MeanAbsoluteError, output: depth, target: 1}}
batch_transforms: [{_target_: stagewise.Mixup, alpha: 0.2}]
optimizers:
  head: {keys: "head.*", optimizer: torch.optim.SGD, scheduler: stagewise.WarmupStableDecay}
  rest: {optimizer: {_target_: torch.optim.AdamW, groups: [{keys: "*.bias", weight_decay: 0}]}}
warmup_steps: 10
ema: {decay: 0.9}
score: {error: min, loss: {direction: min, weight: 0.1}}
select: best
monitors: [{_target_: stagewise.NoImprovement, patience: 5}]
stopping: {min_steps: 20, max_minutes: 60}
init:
  - {from: "hf://org/repo@v1/a.safetensors", key: ema, prefix: net, rename: {fc: head}}
  - {from: local.safetensors, into: body}
zero: {keys: "gate.*", chunks: 6, at: [2, 5], dim: 1, if_not_loaded: true}
export: {onnx: true, optimize: true, opset: 20, predictions: [test], dtype: bfloat16, shard_mb: 9, publish: org/mine}
stages: [{name: a, steps: 100, require: {error: "< 1"}}]
sweep: {seed: [0, 1]}
ensemble: [seed]
"""


def test_the_files_of_an_experiment_are_named_as_in_every_release():
    header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    Path("local.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"x")
    jobs = [job for job in jobs_of(STORE, plan(PINNED_EXPERIMENT)) if job.values.get("seed") != "1"]
    assert [(job.kind, job.output.parent.name) for job in jobs[:12]] == [
        ("fetch", "283d0a5ca7db3c7d"),
        ("fit", "f2dd9a431e2f1c25"),
        ("train", "b86b1a34e8965f21"),
        ("convert", "b86b1a34e8965f21"),
        ("validate", "595c46fea8d1957e"),
        ("gate", "4cc85b40d11e10c4"),
        ("test", "f45eab2ac9002a74"),
        ("export", "be31f7d5245b7e01"),
        ("onnx", "ae2f49437775892e"),
        ("predict", "1176a97906640498"),
        ("publish", "e893112d1faa5e38"),
        ("train", "764d448eb0c26b5f"),  # the ensemble
    ]
