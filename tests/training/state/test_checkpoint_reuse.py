"""`base@4` is that stage's state at step 4, whether its checkpoint was kept or not."""

import shutil
from pathlib import Path

import pytest

from harness import SHARED, STORE, bits, config, elsewhere, plan, result, stop_at, train, train_through, uninterrupted
from setups import setup
from stagewise.checkpoints.storage import load_checkpoint
from stagewise.errors import ConfigError
from stagewise.store.records import record_in

LEDGER = {"callbacks": [*SHARED["callbacks"], "toys.Ledger"]}
DECAYING = {"scheduler": {"_target_": "stagewise.WarmupStableDecay", "decay": 0.9}}
BASE = {"name": "base", "steps": 12}


def branch(step, **more):
    return {"name": "early", "parent": f"base@{step}", "steps": 3, **more}


def trained():
    """The steps that were trained since the last call."""
    steps = [int(line) for line in Path("trained").read_text().split()] if Path("trained").exists() else []
    Path("trained").unlink(missing_ok=True)
    return steps


def state(path):
    checkpoint = load_checkpoint(path)
    return {
        key: bits(checkpoint.get(key)) for key in ("state_dict", "optimizer_states", "lr_schedulers", "ema_state_dict")
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step schedule", "plateau", "own warm-up", "stream", "by hand"])
@pytest.mark.parametrize("step", [0, 5, 7])
def test_a_branch_from_a_step_has_the_bits_of_a_line_that_is_cut_there(name, step):
    line = setup(name, stages=[{"name": "base", "steps": step}, {"name": "early", "steps": 3}])
    assert result(train(setup(name, stages=[BASE, branch(step)])).path) == uninterrupted(line)


@pytest.mark.parametrize(
    "chosen",
    [
        config(**DECAYING),
        setup("own one-cycle"),
        setup("experiment", select="best"),
        config(
            callbacks=[
                {
                    "_target_": "lightning.pytorch.callbacks.StochasticWeightAveraging",
                    "swa_lrs": 0.1,
                    "swa_epoch_start": 1,
                }
            ]
        ),
    ],
    ids=["a schedule", "a module's schedule", "selection", "weight averaging"],
)
@pytest.mark.parametrize("kept", [[], [3]], ids=["from the start", "from step 3"])
def test_a_step_that_is_computed_again_is_the_one_that_the_stage_passed_through(chosen, kept):
    base = {"name": "base", "epochs": 3}
    with elsewhere("kept"):
        expected = state(train(config(chosen, stages=[base], checkpoint={"milestones": [7]})).checkpoint_at(7))
    chosen = config(chosen, checkpoint={"milestones": kept, "keep_last": 1})
    folder = train(config(chosen, stages=[base]))
    before = {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}
    train(config(chosen, stages=[base], evaluations={"curve": {"split": "validation", "at": 7}}))
    assert state(Path("results/toy/base@7/checkpoint.ckpt")) == expected
    assert {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()} == before


def test_no_step_is_trained_twice_where_the_branch_is_known_in_advance():
    train(config(**LEDGER, stages=[BASE, branch(7)]))
    assert trained() == [*range(1, 13), 8, 9, 10]


@pytest.mark.slow
def test_a_branch_that_is_added_later_starts_from_the_nearest_checkpoint_also_through_a_kill():
    chosen = config(**LEDGER, checkpoint={"milestones": [2, 4, 9]})
    train(config(chosen, stages=[BASE]))
    trained()
    folder = train_through(
        config(chosen, stages=[BASE, branch(7)]), "on_train_batch_start 6 SIGTERM", "on_train_batch_start 8 crash"
    )
    assert trained() == [5, 6, 7, 8, 8, 9, 10]
    assert result(folder.path) == uninterrupted(config(chosen, stages=[BASE, branch(7)]))


@pytest.mark.parametrize("step", [7, 12])
def test_a_longer_stage_trains_no_branch_again(step):
    train(config(**LEDGER, stages=[BASE, branch(step)]))
    trained()
    train(config(**LEDGER, stages=[{**BASE, "steps": 14}, branch(step)]))
    assert trained() == [13, 14]


@pytest.mark.slow
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_longer_stage_that_reads_its_length_has_other_steps_and_undoing_that_trains_nothing(is_finished):
    short, long = (config(**LEDGER, **DECAYING, stages=[{**BASE, "steps": steps}, branch(7)]) for steps in (12, 20))
    if is_finished:
        train(short)
    else:
        train(config(short, stages=[BASE]))
        stop_at(short, 5)
    assert result(train(long).path) == uninterrupted(long)
    assert result(train(short).path) == uninterrupted(short)
    trained()
    train(long)
    train(short)
    assert trained() == []


def test_init_takes_a_step():
    other = {"name": "other", "parent": "none", "steps": 0, "init": "stage:base@7"}
    folder = train(config(stages=[BASE, other]))
    assert state(folder.checkpoint)["state_dict"] == uninterrupted(config(stages=[{**BASE, "steps": 7}]))["state_dict"]


def test_a_step_outlasts_its_stage():
    chosen = config(**LEDGER, stages=[BASE, branch(7)])
    expected = result(train(chosen).path)
    shutil.rmtree(STORE.folder(plan(chosen).stages[0].fingerprint).path)
    trained()
    assert result(train(chosen).path) == expected
    assert trained() == [8, 9, 10, 11, 12]


@pytest.mark.parametrize(("step", "message"), [(11, "has ended at step 10"), (3, "starts at step 5")])
def test_a_step_outside_a_stage_of_epochs_is_refused_once_that_is_known(step, message):
    stages = [{"name": "first", "epochs": 1}, {"name": "base", "epochs": 1}, branch(step)]
    with pytest.raises(
        ConfigError, match=rf"config.yaml:\d+: stages\[2\].parent needs base@{step}, but that stage {message}"
    ):
        train(config(stages=stages))


def test_debug_mode_takes_a_stages_end_for_any_step():
    assert train(config(debug=True, stages=[{**BASE, "steps": 5000}, branch(4000)])).record().step == 6


def test_a_step_that_is_computed_later_has_the_hash_seed_of_its_stage(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "5")
    train(config(stages=[BASE]))
    monkeypatch.delenv("PYTHONHASHSEED")
    folder = train(config(stages=[BASE, branch(7)]))
    assert (record_in(Path("results/toy/base@7")).hash_seed, folder.record().hash_seed) == ("5", "5")
