"""Promotion, samplers and `${results:...}`, against a hand-written loop and Optuna's own."""

import json
import re
import shutil
from pathlib import Path

import optuna
import pytest

import stagewise
from harness import STORE, command, config, elsewhere, result, run_all, write
from search_setups import RATES, SCALE, TPE, by_hand, halving, leaders, outcomes, trained
from stagewise.config.load import load_config
from stagewise.errors import StagewiseError
from stagewise.jobs.output_links import link_results
from stagewise.report.page import write_report
from stagewise.workflow.planning import outlook_for

TABLE = {"table": {"run": {"_target_": "searching.table", "variants": "${results:a}"}}}


def current_plan(settings=None):
    if settings:
        write(settings)
    return outlook_for(STORE, load_config()).plan


def test_promotion_is_successive_halving_and_the_winner_has_the_bits_of_a_plain_run():
    rates = [0.02, 0.5, 1e12, 0.3, 0.6]
    ran = run_all(halving(3, 2, sweep={"optimizer.lr": rates}))
    left = rates
    for steps, count in ((3, 3), (6, 2), (9, 1)):
        finalists, left = left, sorted(left, key=lambda lr: by_hand(lr, steps)[1])[:count]
    (best,) = left
    assert best != min(rates, key=lambda lr: by_hand(lr, 3)[1])  # the first leader does not win
    assert stagewise.load("results/toy/best/last").weight.item() == by_hand(best, 9)[0]
    assert [len([name for name in trained(ran) if name.startswith(stage)]) for stage in ("a", "b", "last")] == [5, 3, 2]
    assert {path.parts[2] for path in Path("results/toy").glob("*=*/*/test.json")} == {f"lr={lr}" for lr in finalists}
    assert leaders()[0]["scores"] == {
        stage: pytest.approx(by_hand(best, steps)[1]) for stage, steps in (("a", 3), ("b", 6), ("last", 9))
    }
    assert list(outcomes().values()) == ["best", "finished", "dropped after b", "dropped after a", "diverged"]
    assert run_all(Path("config/config.yaml").read_text()) == []

    text, winner = Path("results/toy/best/config.yaml").read_text(), result("results/toy/best/last")
    with elsewhere("by itself"):
        assert trained(run_all(text)) == ["a", "b", "last"]
        assert result("results/toy-best/last") == winner

    write_report(STORE, current_plan())
    page = Path("results/toy/report.html").read_text()
    assert page.count('class="variant"') == 5 + 3 + 2
    curves = re.findall(r'<title>([^<]*)</title><polyline[^>]*points="([^"]*)"', page.partition("Curves by")[2])[:5]
    lengths = {label: len(points.split()) for label, points in curves}
    assert (lengths["dropped after a"], lengths["dropped after b"], lengths[f"lr={best}"]) == (3, 6, 9)


def test_raising_promote_or_trials_trains_only_what_is_new_and_shared_stages_train_once():
    def search(trials, promote):
        stages = [{"name": "base", "steps": 1}, *halving(promote)["stages"]]
        return config(
            SCALE, stages=stages, sweep={"stages.a.optimizer.lr": {"low": 0.01, "high": 0.3}}, search={"trials": trials}
        )

    first = trained(run_all(search(2, 1)))
    assert (first[:3], len(first)) == (["a_trial_0", "a_trial_1", "base"], 4)
    assert {first[3], *trained(run_all(search(2, 2)))} == {"last_trial_0", "last_trial_1"}
    write(search(3, 3))
    assert "old result" not in command("clean")
    assert trained(run_all(search(3, 3))) == ["a_trial_2", "last_trial_2"]
    assert trained(run_all(search(3, 1))) == []
    assert len(list(Path("results/toy").glob("*=*/last"))) == 1


def test_results_that_wait_for_a_reopened_choice_are_not_cleaned_away():
    run_all(halving(1, sweep={"optimizer.lr": [0.1, 0.3]}))
    wider = halving(1, sweep={"optimizer.lr": [0.1, 0.3, 0.01]})
    link_results(STORE, current_plan(wider))
    shutil.rmtree(STORE.path / "runs", ignore_errors=True)
    assert not Path("results/toy/best").exists()
    assert "old result" not in command("clean")
    assert trained(run_all(wider)) == ["a_lr_0_01"]


def test_seeds_are_judged_by_their_mean_and_go_on_together():
    model = {"_target_": "searching.Scale", "spread": 2.0}
    settings = halving(1, steps=1, model=model, sweep={"optimizer.lr": [0.1, 0.2], "seed": [0, 1]}, ensemble=["seed"])
    assert [name for name in trained(run_all(settings)) if not name.startswith("a_")] == [
        "ensemble_lr_0_2",
        "last_lr_0_2_seed_0",
        "last_lr_0_2_seed_1",
    ]
    losses = [
        json.loads(Path(f"results/toy/lr=0.2,seed={seed}/a/validation.json").read_text())["metrics"]["loss"]
        for seed in (0, 1)
    ]
    assert losses[0] != losses[1]
    assert leaders()[0]["scores"]["a"] == pytest.approx(sum(losses) / 2)
    assert Path("results/toy/best/last").resolve() == Path("results/toy/lr=0.2,seed=0/last").resolve()


def test_a_tie_goes_to_the_earlier_variant_and_the_score_decides():
    run_all(halving(1, sweep={"trainer.gradient_clip_val": [200, 100]}))
    assert outcomes() == {"gradient_clip_val=200": "best", "gradient_clip_val=100": "dropped after a"}
    run_all(halving(1, sweep={"optimizer.lr": [0.3, 0.01]}, score={"loss": "max"}))
    assert outcomes() == {"lr=0.01": "best", "lr=0.3": "dropped after a"}


def test_only_finalists_are_tested_gated_and_exported():
    evaluations = {"held": {"split": "test"}, "seen": {"split": "validation"}}
    stages = [{"name": "a", "steps": 2, "promote": 1, "require": {"loss": "< 3"}}]
    ran = run_all(
        config(
            SCALE,
            stages=stages,
            sweep={"optimizer.lr": [0.001, 0.3]},
            evaluations=evaluations,
            export={"predictions": ["test"]},
        )
    )
    kinds = {name: {rule.partition("_a_")[0] for rule in ran if rule.endswith(name)} for name in ("0_001", "0_3")}
    assert kinds["0_001"] == {"train", "convert", "validate", "evaluate_seen"}
    assert kinds["0_3"] - kinds["0_001"] == {"gate", "test", "evaluate_held", "predict_test"}


def test_a_variant_that_fails_for_another_cause_holds_up_the_choice():
    settings = halving(1, sweep={"model.is_broken": [False, True]})
    with pytest.raises(ValueError, match="has a bug"):
        run_all(settings)
    assert set(outcomes().values()) == {"undecided"}
    assert "waits for the validation of is_broken=true" in command("status")
    assert [place.rule for place in current_plan().places] == ["promote_a", "train_last_place_1", "choose_best"]


def test_a_diverged_variant_is_tried_again_only_when_its_code_or_data_change(monkeypatch):
    Path("slope.txt").write_text("nan")
    Path("from_file.py").write_text(
        "import searching\n\ndef line(split):\n    return searching.line(split, float(open('slope.txt').read()))\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    settings = halving(1, data="from_file.line", sweep={"optimizer.lr": [0.1, 0.3]})
    for _ in range(2):
        with pytest.raises(StagewiseError, match="Every variant .* has diverged"):
            run_all(settings)
    assert [STORE.folder(stage.fingerprint).record().attempts for stage in current_plan().stages] == [1, 1]
    Path("slope.txt").write_text("3")
    run_all(settings)
    assert outcomes() == {"lr=0.3": "best", "lr=0.1": "dropped after a"}


@pytest.mark.slow
def test_a_variant_may_diverge_on_two_processes_or_after_a_promotion():
    sweep = {"stages.last.optimizer.lr": [1e15, 0.1]}
    run_all(halving(2, sweep=sweep, resources={"processes": 2}))
    assert outcomes() == {"lr=0.1": "best", "lr=1000000000000000.0": "diverged"}


def test_a_sampler_draws_what_optunas_own_loop_draws_and_can_go_on():
    sweep = {"optimizer.lr": RATES, "model.start": [0.0, 1.0, 5.0]}
    search = {"trials": 5, "at_once": 2, "seed": 3, "sampler": TPE}
    run_all(halving(1, sweep=sweep, search=search))
    assert [
        name for name in trained(run_all(halving(1, sweep=sweep, search={**search, "trials": 6}))) if name[0] == "a"
    ] == ["a_trial_5"]

    study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=3))
    expected = {}
    for _ in range(3):
        trials, values = [], []
        for _ in range(2):
            trials.append(trial := study.ask())
            start = trial.suggest_categorical("start", sweep["model.start"])
            values.append({"lr": float(f"{trial.suggest_float('lr', 1e-3, 10, log=True):.6g}"), "start": start})
        for trial, drawn in zip(trials, values, strict=True):
            study.tell(trial, by_hand(drawn["lr"], 3, drawn["start"])[1])
            expected[f"trial={trial.number}"] = drawn
    assert {row["name"]: row["values"] for row in leaders()} == expected
    assert leaders()[0]["name"] == f"trial={study.best_trial.number}"


def test_a_sampler_that_is_none_is_an_error_at_its_line():
    for sampler, message in (
        ("optuna.samplers.TPE", "is wrong"),
        ("collections.Counter", "is not a sampler of Optuna"),
    ):
        with pytest.raises(StagewiseError, match=rf"config.yaml:\d+: search.sampler.* {message}"):
            run_all(halving(1, sweep={"optimizer.lr": RATES}, search={"trials": 2, "sampler": sampler}))


def test_places_show_the_whole_search_before_anything_has_run():
    stages = [{"name": "base", "steps": 1}, *halving(2, 1)["stages"]]
    search = {"trials": 3, "at_once": 2, "sampler": TPE}
    made = current_plan(
        config(SCALE, stages=stages, sweep={"stages.a.optimizer.lr": RATES}, search=search, tasks=TABLE)
    )
    assert {place.rule: set(place.after) for place in made.places} == {
        "train_base": {"sample_1"},
        "train_a_trial_0": {"sample_1", "train_base"},
        "train_a_trial_1": {"sample_1", "train_base"},
        "sample_2": {"sample_1", "train_a_trial_0", "train_a_trial_1"},
        "train_a_trial_2": {"sample_2", "train_base"},
        "promote_a": {"sample_2", "train_a_trial_0", "train_a_trial_1", "train_a_trial_2"},
        "train_b_place_1": {"promote_a"},
        "train_b_place_2": {"promote_a"},
        "promote_b": {"promote_a", "train_b_place_1", "train_b_place_2"},
        "train_last_place_1": {"promote_a", "promote_b"},
        "choose_best": {"promote_a", "promote_b", "train_last_place_1"},
        "task_variants_of_a": {"promote_a", "train_a_trial_0", "train_a_trial_1", "train_a_trial_2"},
        "task_table": {"task_variants_of_a"},
    }
    assert "more trials to draw" in command("status")
    command("dag", "--output", "dag.svg")
    assert Path("dag.svg").read_text().count("a place to be filled") == 9


@pytest.mark.parametrize("promote", [None, 1])
def test_a_task_gets_the_results_of_all_variants_once(promote):
    sweep = {"optimizer": [{"_target_": "torch.optim.SGD", "lr": lr, "momentum": 0.5} for lr in (0.1, 0.3)]}
    assert run_all(halving(promote, sweep=sweep, tasks=TABLE)).count("task_table") == 1
    entries = json.loads(Path("results/toy/table/table.json").read_text())
    assert [
        (entry["values"]["optimizer"]["lr"], entry["metrics"]["loss"], entry["has_model"]) for entry in entries
    ] == [(lr, pytest.approx(by_hand(lr, 3)[1]), True) for lr in (0.1, 0.3)]
    sweep["optimizer"].pop()
    assert "task_table" in run_all(halving(promote, sweep=sweep, tasks=TABLE))


def test_a_task_of_all_variants_cannot_name_the_result_of_one():
    task = {"shell": "ls ${results:a} ${result:a}"}
    with pytest.raises(StagewiseError, match=r'tasks.t.shell names "a", which differs between variants'):
        current_plan(halving(None, sweep={"seed": [0, 1]}, tasks={"t": task}))


def test_a_search_within_one_branch_leaves_the_other_to_every_variant():
    stages = [
        {"name": "other", "steps": 1},
        {"name": "a", "parent": "none", "steps": 1, "promote": 1},
        {"name": "last", "steps": 1},
    ]
    ran = trained(run_all(config(SCALE, stages=stages, sweep={"optimizer.lr": [0.1, 0.3]})))
    assert [name for name in ran if name.startswith("last")] == ["last_lr_0_3"]
    assert len(list(Path("results/toy").glob("*=*/other/test.json"))) == 2
    assert stagewise.load("results/toy/best/other").weight.item() == by_hand(0.3, 1)[0]


def test_a_baseline_that_is_listed_last_does_not_name_the_best_variant():
    stages = [*halving(1)["stages"], {"name": "baseline", "parent": "none", "steps": 1, "optimizer": {"lr": 0.1}}]
    run_all(config(SCALE, stages=stages, sweep={"optimizer.lr": [0.01, 0.3]}))
    assert outcomes() == {"lr=0.3": "best", "lr=0.01": "dropped after a"}
