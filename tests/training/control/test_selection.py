from pathlib import Path

import pytest

import stagewise
from harness import (
    ACCURACY,
    SHARED,
    bits,
    config,
    evaluate,
    load,
    plan,
    result,
    rows,
    run_job,
    stop_at,
    train,
    train_through,
    uninterrupted,
)
from stagewise import StagewiseError
from stagewise.training.control.selection import History, ValidationResult


def scripted(values, steps=12, **sections):
    """The score at step n is the nth value."""
    return config(
        **{
            "metrics": {"mark": {"_target_": "gadgets.Scripted", "values": values}},
            "callbacks": [*SHARED["callbacks"], "gadgets.NoteStep"],
            "score": {"mark": "max"},
            "validation": {"every_steps": 1},
            "stages": [{"name": "a", "steps": steps}],
            **sections,
        }
    )


def test_the_default_score_is_named_in_full_if_validation_logs_it_under_another_name(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    Path("logs_loss.py").write_text(
        "import lightning, torch\n\nclass Net(lightning.LightningModule):\n"
        "    def __init__(self):\n        super().__init__()\n        self.layer = torch.nn.Linear(1, 1)\n"
        "    def training_step(self, batch, index):\n        return self.layer.weight.sum()\n"
        "    def configure_optimizers(self):\n        return torch.optim.SGD(self.parameters(), 0.1)\n"
        "    def validation_step(self, batch, index):\n        self.log('loss', 1.0)\n"
    )
    with pytest.raises(StagewiseError, match=r'needs "val_loss", which validation does not log. Did you mean "loss"'):
        train(config(model="logs_loss.Net", loss=None, optimizer=None, select="best"))


def monitor(name, **arguments):
    return [{"_target_": f"stagewise.{name}", **arguments}]


@pytest.mark.parametrize(
    ("values", "sections", "step", "reason"),
    [
        ([1, 3, 2, 3, 2], {"monitors": monitor("NoImprovement", patience=3)}, 5, "no improvement"),
        ([1, 1.05, 1.09], {"monitors": monitor("NoImprovement", patience=2, min_delta=0.1)}, 3, "no improvement"),
        ([3, 1], {"monitors": monitor("NoImprovement", patience=1), "stopping": {"min_steps": 7}}, 7, "no improvement"),
        ([1, 5, 3, 3.1, 3], {"monitors": monitor("Plateau", window=3, tolerance=0.2)}, 5, "a plateau"),
        ([1], {"monitors": "gadgets.after_five"}, 5, "five steps"),
        (list(range(99)), {"monitors": monitor("Extend", steps=3, max_steps=20)}, 20, "its length"),
        (list(range(16)), {"monitors": monitor("Extend", steps=3, max_steps=99)}, 18, "its length"),
    ],
)
def test_monitors_decide_the_end_also_through_a_kill(values, sections, step, reason):
    chosen = scripted(values, checkpoint={"every_steps": 1}, **sections)
    folder = train_through(chosen, f"on_train_batch_start {step - 1} crash", f"on_train_end {step} crash")
    assert (folder.record().step, folder.record().ended_by[: len(reason)]) == (step, reason)
    assert result(folder.path) == uninterrupted(chosen)


def test_overfitting_needs_a_falling_training_loss():
    def verdict(losses):
        return stagewise.Overfitting(2)(
            History([ValidationResult(0, *pair) for pair in zip([1, 3, 2, 1], [{}] * 4, losses, strict=True)], 4, False)
        )

    assert verdict([4, 3, 2, 1]).startswith("overfitting")
    assert verdict([4, 3, 2, 5]) is None
    folder = train(
        scripted(
            [1],
            loader={"micro_batch_size": 4},
            validation={"every_steps": 3},
            monitors=monitor("Overfitting", patience=9),
        )
    )
    means = [entry["training_loss"] for entry in load(folder.path)["stagewise"]["selection"]["validations"]]
    assert means[1] == pytest.approx(sum(row["loss"] for row in rows(folder.path)[3:6]) / 3)


def second_for_each_step():
    return int(Path("step").read_text()) if Path("step").exists() else 0


def test_the_time_budget_counts_all_attempts_and_bounds_monitors():
    chosen = scripted([1], steps=999, stopping={"max_minutes": 1, "min_steps": 500}, monitors="gadgets.after_five")
    Path("trouble").write_text("on_train_batch_start 29 SIGTERM")
    assert train(chosen, clock=second_for_each_step).record().state == "interrupted"
    record = train(chosen, clock=second_for_each_step).record()
    assert (record.ended_by, record.step) == ("stopping.max_minutes", 60)


def test_the_best_checkpoints_are_kept_and_the_best_is_handed_on():
    values = [1, 7, 2, 9, 3, 4, 5, 1]
    stages = [{"name": "a", "steps": 8, "select": "best"}, {"name": "b", "steps": 0, "select": "last"}]
    folder = train(scripted(values, checkpoint={"keep_best": 2, "keep_last": 1}, stages=stages))
    assert sorted(path.name[-7:-5] for path in Path("results/toy/a/checkpoints").iterdir()) == ["02", "04", "08"]
    assert bits(load(folder.path)["state_dict"]) == uninterrupted(scripted(values, steps=4))["state_dict"]
    assert (load("results/toy/a")["global_step"], folder.record().step) == (4, 8)


def test_a_score_may_mix_metrics_and_later_stages_count_from_the_step_reached():
    score = {"mark": {"direction": "max", "weight": 10}, "loss": "min"}
    stages = [{"name": "a", "steps": 50, "monitors": "gadgets.after_five"}, {"name": "b", "steps": 2, "monitors": None}]
    best = train(scripted([1, 2, 3, 4, 5, 9, 1], score=score, stages=stages)).record().best
    first, _ = rows("results/toy/b")
    assert (first["step"], best["step"], best["score"]) == (6, 6, pytest.approx(90 - first["val_loss"]))


def test_keeping_the_best_or_a_new_metric_trains_nothing_again_and_a_new_score_does():
    def fingerprint(**sections):
        return plan(config(**sections)).stages[0].fingerprint

    assert fingerprint(checkpoint={"keep_best": 2}, score={"loss": "max"}) == fingerprint()
    assert fingerprint(select="best", metrics=ACCURACY) == fingerprint(select="best", score={"loss": "min"})
    assert fingerprint(select="best", metrics=ACCURACY, score={"accuracy": "max"}) != fingerprint(select="best")


def test_a_gate_names_the_metric_its_value_and_the_bound():
    def gated(bound):
        return config(stages=[{"name": "a", "steps": 3, "require": {"loss": bound}}])

    loss = evaluate(gated("< 0.01"))["metrics"]["loss"]
    with pytest.raises(StagewiseError, match=f"loss is {loss:.6g}, and must be < 0.01"):
        run_job("gate", plan(gated("< 0.01")).stages[0])
    run_job("gate", plan(gated("<= 1e2")).stages[0])
    with pytest.raises(StagewiseError, match=r"require.loss is 0.8. Write a comparison"):
        plan(gated(0.8))


@pytest.mark.parametrize("fate", ["missing", "damaged"])
def test_a_lost_best_checkpoint_is_named_and_the_advice_brings_it_back(fate):
    chosen = scripted([1, 2, 9, 3], steps=8, select="best")
    folder = stop_at(chosen, 6)
    best = folder.checkpoint_at(3)
    data = bytearray(best.read_bytes())
    data[data.index(b"/data/0") + 100] ^= 1
    best.unlink() if fate == "missing" else best.write_bytes(data)
    with pytest.raises(StagewiseError, match=f"step-00000003.ckpt, is {fate}.*remove the checkpoints from step 3 on"):
        train(chosen)
    assert folder.record().state == "failed"
    for step in range(3, 9):
        folder.checkpoint_at(step).unlink(missing_ok=True)
    assert result(train(chosen).path) == uninterrupted(chosen)
