import json
from pathlib import Path

import pytest
import torch

import stagewise
import toys
from harness import OWN, STORE, config, evaluate, plan, train
from stagewise import StagewiseError
from stagewise.jobs.graph import jobs_of

STAGES = [{"name": "small", "steps": 2}, {"name": "large", "steps": 2}]
SWEPT = config(stages=STAGES, sweep={"seed": [0, 1, 2], "stages.large.optimizer.lr": [3e-4, 1e-4]})


def test_shared_stages_are_one_job_and_equal_a_single_runs():
    made = plan(SWEPT)
    rules = [job.rule for job in jobs_of(STORE, made) if job.kind == "train"]
    assert rules[:3] == ["train_small_seed_0", "train_large_seed_0_lr_0_0003", "train_large_seed_0_lr_0_0001"]
    assert len(rules) == 3 + 6
    single = plan(config(seed=1, stages=[STAGES[0], {**STAGES[1], "optimizer": {"lr": 1e-4}}]))
    assert made.stage("seed=1,lr=0.0001/large").fingerprint == single.stages[1].fingerprint


def test_any_value_gives_a_safe_name_of_its_own():
    made = plan(
        config(sweep={"version": ["../x", "a b", "$(c)"], "model.width": [1], "data.splits.test.width": [{"a": 1}]})
    )
    assert [stage.variant for stage in made.stages] == [
        f"version={v},model.width=1,test.width=0" for v in (".._x", "a_b", "_c_")
    ]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"sweep": {"seed": 3}}, "needs a list of values"),
        ({"sweep": {"seed": [1, 1]}}, "lists a value twice"),
        ({"sweep": {"sede": [1, 2]}}, 'not a known key. Did you mean "seed"'),
        ({"sweep": {"loader.batch_size": [8, -1]}}, r"sweep.loader.batch_size\[1\] is '-1'"),
        ({"sweep": {"stages.lage.steps": [1, 2]}}, 'Did you mean "large"'),
        ({"sweep": {"seed": [1, 2]}, "stages": [{"name": "a", "steps": 1, "seed": 5}]}, "has no effect"),
        ({"sweep": {f"vars.{key}": list(range(10)) for key in "abcdefghi"}}, "1,000,000,000 variants"),
        ({"ensemble": ["sead"]}, 'Did you mean "seed"'),
        ({**OWN, "sweep": {"seed": [0, 1]}, "ensemble": "seed"}, "needs an nn.Module with a loss"),
    ],
)
def test_a_bad_sweep_is_refused(sections, message):
    with pytest.raises(StagewiseError, match=message):
        plan(config(SWEPT, **sections))


def test_an_ensemble_is_evaluated_and_exported_as_one_model():
    found = evaluate(config(stages=STAGES, sweep={"seed": [0, 1]}, ensemble="seed"))["metrics"]["loss"]
    members, points = [toys.Net().eval(), toys.Net().eval()], toys.Points("validation")
    for seed, member in enumerate(members):
        stagewise.load_weights(member, f"results/toy/seed={seed}/large")
    mean = (members[0](points.inputs) + members[1](points.inputs)) / 2
    assert found == pytest.approx(torch.nn.functional.cross_entropy(mean, points.targets).item())
    whole = stagewise.Ensemble([toys.Net(), toys.Net()]).eval()
    stagewise.load_weights(whole, "results/toy/ensemble/model.safetensors")
    torch.testing.assert_close(whole(points.inputs), mean)


@pytest.mark.slow
def test_debug_mode_takes_a_few_steps_apart_from_real_results():
    chosen = config(SWEPT, stages=[{"name": "small", "epochs": 900}, {"name": "large", "until_step": 10**6}])
    real, made = plan(chosen), plan({**chosen, "debug": True})
    assert len(made.variants()) == 4
    assert not {stage.fingerprint for stage in real.stages} & {stage.fingerprint for stage in made.stages}
    train({**chosen, "debug": True})
    assert json.loads(Path("results/toy-debug/seed=2,lr=0.0003/large/stage.json").read_text())["step"] == 6
    assert not Path("results/toy").exists()


def test_an_ensemble_waits_for_the_gates_of_all_its_members_stages():
    gated = [{"name": name, "steps": 1, "require": {"loss": "< 1"}} for name in "ab"]
    jobs = jobs_of(STORE, plan(config(stages=gated, sweep={"seed": [0, 1]}, ensemble=["seed"])))
    (ensemble,) = (job for job in jobs if job.rule == "train_ensemble")
    assert ensemble.waits_for == [job.output for job in jobs if job.kind == "gate"]
    assert len(ensemble.waits_for) == 4
