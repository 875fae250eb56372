import json
import math
import statistics
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import (
    OWN,
    SHARED,
    STORE,
    bits,
    command,
    config,
    elsewhere,
    load,
    plan,
    result,
    rows,
    train,
    train_on,
    train_through,
    uninterrupted,
)
from stagewise import StagewiseError
from stagewise.checkpoints import retention
from stagewise.checkpoints.retention import RetentionPolicy
from stagewise.config.schema.sections import Recovery
from stagewise.report.page import write_report
from stagewise.training.control.loss_watch import LossWatch
from stagewise.training.parallel.process_group import ProcessGroup

RECOVERY = {"spike": 6, "back_steps": 4, "skip_steps": 6}
# Samples 114 to 119 come in step 20.
SPOILED = {
    **SHARED,
    "model": "mishaps.Unbounded",
    "data": {"_target_": "mishaps.Spoiled", "bad": [115]},
    "loader": {"batch_size": 6, "micro_batch_size": 1, "shuffle": False},
    "callbacks": ["toys.Saboteur", "toys.Ledger"],
    "checkpoint": {"every_steps": 3},
    "recovery": RECOVERY,
    "stages": [{"name": "a", "steps": 26}],
}


def spoiled(factor="nan", bad=(114, 115, 116), **sections):
    return config(SPOILED, **{"data": {**SPOILED["data"], "bad": list(bad), "factor": factor}, **sections})


def with_curve(values, **recovery):
    return config(
        SPOILED,
        model="toys.Echo",
        loss=None,
        data={"_target_": "mishaps.Curve", "values": values},
        loader={"batch_size": 1},
        recovery={"back_steps": 1, "skip_steps": 2, **recovery},
        stages=[{"name": "a", "steps": 20}],
    )


def skipped(folder):
    return json.loads((folder.path / "stage.json").read_text())["skipped"]


def listed(chosen, *skips):
    """The result of the same stage with no recovery, and these skips."""
    stage = {**chosen["stages"][0], "skip": [{"at": at, "steps": steps} for at, steps in skips]}
    return uninterrupted(config(chosen, recovery=None, stages=[stage]))


def trained_steps():
    steps = [int(line) for line in Path("trained").read_text().split()] if Path("trained").exists() else []
    Path("trained").unlink(missing_ok=True)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [
        spoiled(),
        spoiled(-1e4),
        spoiled(checkpoint={"every_steps": 1, "keep_last": 1}),
        spoiled(-1e4, checkpoint=None),
        spoiled(model=OWN["model"], loss=None, optimizer=None, loader={"micro_batch_size": 3}),
        spoiled(data={"_target_": "mishaps.SpoiledStream", "bad": [115]}),
        spoiled(select="best", validation={"every_steps": 1}, checkpoint={"every_steps": 5, "keep_last": 1}),
    ],
    ids=["nan", "spike", "each step saved", "no checkpoint", "own module", "stream", "best"],
)
def test_a_recovered_stage_has_the_bits_of_one_that_lists_the_skip(chosen, caplog):
    folder = train(chosen)
    assert skipped(folder) == [{"at": 15, "steps": 6}]
    assert [row["step"] for row in rows(folder.path)] == list(range(1, 27))
    assert "cannot finish" not in caplog.text
    assert result(folder.path) == listed(chosen, (15, 6))


@pytest.mark.slow
def test_kills_before_in_and_after_a_rollback_change_no_bit():
    chosen = spoiled(-1e4, bad=(114, 115, 116, 168, 169, 170))
    kills = [
        "on_train_batch_start 18 SIGTERM",
        "on_before_optimizer_step 19 crash",
        "on_train_start 15 crash",
        "on_train_batch_start 16 SIGTERM",
        "on_train_batch_start 21 crash",
    ]
    folder = train_through(chosen, *kills)
    assert skipped(folder) == [{"at": 15, "steps": 6}, {"at": 18, "steps": 6}]
    assert result(folder.path) == listed(chosen, (15, 6), (18, 6))


@pytest.mark.parametrize(("processes", "strategy", "factor"), [(2, "ddp", "nan"), (3, "fsdp", -1e4)])
def test_any_number_of_processes_makes_the_same_rollback(processes, strategy, factor):
    with elsewhere("one"):
        alone = train(spoiled(factor))
        expected = alone.record().rollbacks, bits(load(alone.path)["state_dict"]), rows(alone.path)
    folder = train_on(processes, spoiled(factor), strategy=strategy)
    assert len(folder.record().rollbacks) == 1
    assert (folder.record().rollbacks, bits(load(folder.path)["state_dict"]), rows(folder.path)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "strategy"), [(1, "ddp"), (2, "zero")])
def test_weights_that_are_not_finite_are_not_saved_and_the_next_loss_decides(processes, strategy):
    chosen = with_curve([1] * 20 + [0] * 2 + [1] * 40)
    chosen |= {"model": "mishaps.BadGradient", "checkpoint": {"every_steps": 1}}
    folder = train_on(processes, config(chosen, loader={"batch_size": 2}), strategy=strategy)
    assert (folder.record().state, skipped(folder)) == ("done", [{"at": 10, "steps": 2}])


def test_a_spike_is_measured_in_standard_deviations_of_the_recent_losses():
    values = [1.0, 2.0, 3.0] * 4 + [8.0] + [1.0, 2.0, 3.0] * 4
    expected = (8 - statistics.mean(values[:12])) / statistics.stdev(values[:12])
    assert skipped(train(with_curve(values, spike=expected + 0.01))) == []
    (rollback,) = train(with_curve(values, spike=expected - 0.01)).record().rollbacks
    assert (rollback.step, rollback.loss, rollback.deviations) == (13, 8, pytest.approx(expected))


def test_among_losses_that_scatter_by_factors_a_spike_must_stand_out_on_a_log_scale():
    recent = [0.01, 0.02, 0.08] * 4
    assert statistics.mean(recent) + 6 * statistics.stdev(recent) < 0.5
    assert skipped(train(with_curve([*recent, 0.5, *recent], spike=6))) == []
    logs = [math.log(loss) for loss in recent]
    (rollback,) = train(with_curve([*recent, 8.0, *recent], spike=6)).record().rollbacks
    assert rollback.deviations == pytest.approx((math.log(8) - statistics.mean(logs)) / statistics.stdev(logs))


@pytest.mark.parametrize("lowest", [0.0, -0.01])
def test_losses_that_have_no_logarithm_are_judged_as_they_are(lowest):
    recent = [lowest, 0.02, 0.08] * 4
    (rollback,) = train(with_curve([*recent, 0.5, *recent], spike=6)).record().rollbacks
    assert rollback.deviations == pytest.approx((0.5 - statistics.mean(recent)) / statistics.stdev(recent))


@pytest.mark.parametrize(
    ("values", "spike"), [([1] * 12 + [1e6] + [1] * 12, None), ([1] * 12 + [1.01] * 12, 6), ([1, 1, 9] + [1] * 20, 6)]
)
def test_no_alarm_without_spike_on_a_flat_curve_or_in_the_first_steps(values, spike):
    assert skipped(train(with_curve(values, spike=spike))) == []


def test_a_long_bad_stretch_is_skipped_from_one_step():
    folder = train(with_curve([1] * 8 + ["nan"] * 4 + [1] * 20))
    assert skipped(folder) == [{"at": 7, "steps": 2}] * 3


def test_past_the_limit_the_stage_names_the_samples_and_a_higher_limit_goes_on():
    chosen = spoiled(bad=(115, 170), recovery={**RECOVERY, "limit": 1})
    with pytest.raises(StagewiseError, match=r"step 23 was not finite.* indices 168, 169, 170, 171, 172, 173\. "):
        train(chosen)
    assert STORE.folder(plan(chosen).stages[0].fingerprint).record().bad_samples == [list(range(168, 174))]
    trained_steps()
    assert len(skipped(train(spoiled(bad=(115, 170))))) == 2
    assert min(trained_steps()) == 19


def test_the_named_samples_are_those_of_the_users_dataset():
    chosen = spoiled(bad=[115], recovery={"limit": 0}, holdout={"validation": 0.1}, loader={"shuffle": True})
    with pytest.raises(StagewiseError, match=r"indices (\d+, )*115\b"):
        train(config(chosen, stages=[{"name": "a", "epochs": 1}]))


@pytest.mark.slow
def test_adding_recovery_keeps_finished_stages_and_the_checkpoints_of_a_diverged_one():
    stages = [{"name": "a", "steps": 5}, {"name": "b", "steps": 21}]
    with pytest.raises(StagewiseError, match="The loss is not finite"):
        train(spoiled(recovery=None, stages=stages))
    trained_steps()
    folder = train(spoiled(stages=stages))
    assert trained_steps() == [19, 20, *range(16, 27)]
    assert result(folder.path) == uninterrupted(spoiled(stages=stages))


def test_checkpoints_from_before_recovery_are_not_given_up_for_a_long_way_back(monkeypatch):
    monkeypatch.setattr("stagewise.training.state.start_point._STEPS_WORTH_ASKING_FOR", 10)
    last_only = {"every_steps": 3, "keep_last": 1}
    with pytest.raises(StagewiseError, match="The loss is not finite"):
        train(spoiled(recovery=None, checkpoint=last_only))
    with pytest.raises(StagewiseError, match=r"checkpoint .*step 18.*back_steps to 1;"):
        train(spoiled(checkpoint=last_only))
    trained_steps()
    train(spoiled(checkpoint=last_only, recovery={**RECOVERY, "back_steps": 1}))
    assert min(trained_steps()) == 19


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "first_trained"),
    [
        ({"limit": 9}, None),
        ({"spike": 7}, None),
        ({"skip_steps": 7}, 16),
        ({"back_steps": 2}, 16),
        ({"spike": 1e30}, 16),
    ],
    ids=str,
)
def test_changing_recovery_computes_again_only_from_the_first_rollback_that_differs(change, first_trained):
    before = train(spoiled(-1e4))
    trained_steps()
    changed = spoiled(-1e4, recovery={**RECOVERY, **change})
    after = train(changed)
    assert min(trained_steps(), default=None) == first_trained
    assert (after == before) == (first_trained is None)
    assert result(after.path) == uninterrupted(changed)
    assert train(config(changed, recovery={**changed["recovery"], "limit": 5})) == after
    assert train(spoiled(-1e4)) == before


@pytest.mark.slow
def test_a_result_with_rollbacks_does_not_stand_for_a_config_without_recovery():
    recovered = train(spoiled(-1e4))
    plain = spoiled(-1e4, recovery=None)
    assert result(train(plain).path) == uninterrupted(plain) != result(recovered.path)


def test_variants_that_recover_otherwise_do_not_share_a_folder():
    assert len({stage.fingerprint for stage in plan(spoiled(sweep={"recovery.skip_steps": [6, 7]})).stages}) == 2


@pytest.mark.slow
def test_a_branch_starts_from_the_state_after_the_rollback():
    branch = {"name": "b", "parent": "a@18", "steps": 1}
    folder = train(spoiled(stages=[{"name": "a", "steps": 26}, branch]))
    stages = [{"name": "a", "steps": 26, "skip": [{"at": 15, "steps": 6}]}, branch]
    assert result(folder.path) == uninterrupted(spoiled(recovery=None, stages=stages))


def test_a_lost_record_gets_its_rollbacks_back_from_the_checkpoints():
    folder = train(spoiled())
    (folder.path / "stage.json").unlink()
    trained_steps()
    assert (skipped(train(spoiled())), trained_steps()) == ([{"at": 15, "steps": 6}], [])


def test_status_and_the_report_show_each_rollback_with_its_cause():
    train(spoiled())
    cause = "the loss of step 20 was not finite"
    write_report(STORE, plan(spoiled()))
    assert f"<td>{cause}</td>" in Path("results/toy/report.html").read_text()
    assert f"a went back to step 15 and skipped the data of 6 step(s), as {cause}" in command("status")
    (stage,) = json.loads(command("status", "--json"))["stages"]
    assert stage["rollbacks"] == [{"step": 20, "at": 15, "steps": 6, "cause": cause}]


def test_a_rollback_trains_few_steps_again_and_few_checkpoints_are_kept_for_it():
    folder = train(spoiled(checkpoint={"every_steps": 1, "keep_last": 1}))
    assert trained_steps()[20] > 15 - RECOVERY["back_steps"]
    assert len(retention.trailers(folder.checkpoints)) <= 4


@settings(max_examples=200)
@given(gaps=st.lists(st.integers(1, 9), min_size=1, max_size=40), back=st.integers(0, 12))
def test_retention_always_keeps_a_checkpoint_to_go_back_to(gaps, back):
    saved, step = set(), 0
    for gap in gaps:
        step += gap
        saved = RetentionPolicy(step, [], 0, Recovery(back_steps=back), []).steps(saved | {step}, [step])
        assert len(saved) <= 3
        if step - back >= gaps[0]:
            assert step - back - max(back, *gaps) <= min(saved) <= step - back


def test_on_a_gpu_no_step_reads_its_loss(monkeypatch):
    monkeypatch.setattr("stagewise.training.control.loss_watch.is_accumulating", lambda trainer: False)
    watch = LossWatch(Recovery(spike=6), ProcessGroup("cuda", 0, 1, 1), {}, in_order=False)
    unreadable = torch.zeros((), device="meta")
    watch.begin_step(1, None, waits_anyway=False)
    watch.on_train_batch_end(None, None, {"loss": unreadable})
    watch.begin_step(2, None, waits_anyway=True)
    with pytest.raises(RuntimeError, match="meta tensors"):
        watch.on_train_batch_end(None, None, {"loss": unreadable})
