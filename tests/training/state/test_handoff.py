import math
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

import stagewise
import toys
from harness import OWN, SHARED, bits, config, elsewhere, journal, load, result, rows, scheduler, train, uninterrupted
from setups import PLATEAU, SETUPS, quick_and_slow, setup
from stagewise import StagewiseError


def stages(*entries):
    return [{"name": name, "steps": 6, **entry} for name, entry in zip("abcdefghijkl", entries, strict=False)]


def rates(stage):
    return [row["lr"] for row in rows(f"results/toy/{stage}")]


# These two take something from the stage's own length: a schedule, and a validation at its end.
@pytest.mark.slow
@pytest.mark.parametrize("name", quick_and_slow(name for name in SETUPS if name not in ("own one-cycle", "experiment")))
def test_cutting_a_stage_at_every_step_changes_no_bit(name):
    cut = result(train(setup(name, stages=stages(*[{"steps": 1}] * 12))).path)
    cut["rows"] = [row for stage in "abcdefghijkl" for row in rows(f"results/toy/{stage}")]
    assert cut == uninterrupted(setup(name))


def test_a_new_learning_rate_wins_over_the_checkpoint():
    folder = train(config(stages=stages({}, {"optimizer": {"lr": 0.003, "weight_decay": 0.5}})))
    assert rates("b") == [0.003] * 6
    (optimizer,) = load(folder.path)["optimizer_states"]
    assert optimizer["param_groups"][0]["weight_decay"] == 0.5
    assert optimizer["state"][0]["step"] == 12


def test_a_new_learning_rate_is_the_base_of_a_schedule_that_goes_on():
    cosine = scheduler("CosineAnnealingLR", T_max=12, eta_min=0.001)
    train(config(scheduler=cosine, stages=stages({}, {"optimizer": {"lr": 0.1}})))
    expected = [0.001 + 0.099 * (1 + math.cos(math.pi * step / 12)) / 2 for step in range(6, 12)]
    assert rates("b") == pytest.approx(expected)


def test_a_new_learning_rate_keeps_what_a_plateau_has_cut():
    train(
        config(
            scheduler={**PLATEAU, "threshold": 0.9},
            validation={"every_steps": 2},
            stages=stages({}, {"optimizer": {"lr": 0.1}}),
        )
    )
    assert rates("a") == pytest.approx([0.01] * 4 + [0.005] * 2)
    assert rates("b") == pytest.approx([0.025] * 2 + [0.0125] * 2 + [0.00625] * 2)


def test_a_new_learning_rate_wins_through_a_modules_own_arguments():
    train(config(OWN, stages=stages({}, {"model": {"cfg": {"lr": 0.8}}})))
    assert rates("b") == pytest.approx([0.7, 0.8, 0.8, 0.8, 0.8, 0.8])


def test_a_new_scheduler_starts_at_its_stage_and_a_removed_one_leaves_the_base_rate():
    first, second = scheduler("ExponentialLR", gamma=0.1), {"gamma": 0.5}
    train(config(scheduler=first, stages=stages({}, {"scheduler": second}, {"scheduler": None})))
    assert rates("b") == pytest.approx([0.01 * 0.5**step for step in range(6)])
    assert rates("c") == [0.01] * 6


def test_a_schedule_over_the_estimated_steps_spans_each_stage():
    train(config(SETUPS["own one-cycle"], stages=stages({}, {})))
    assert rates("a") == rates("b")


@pytest.mark.parametrize(("handoff", "keeps_weights"), [("weights", True), ("none", False)])
def test_a_weaker_handoff_carries_the_counter_but_no_optimizer(handoff, keeps_weights):
    folder = train(config(stages=stages({}, {"handoff": handoff, "steps": 0}, {})))
    before, after = (bits(load(f"results/toy/{stage}")["state_dict"]) for stage in "ab")
    assert (before == after) == keeps_weights
    assert load(folder.path)["global_step"] == 12
    assert load(folder.path)["optimizer_states"][0]["state"][0]["step"] == 6


@pytest.mark.parametrize("base", [SHARED, OWN], ids=["shared", "own"])
def test_what_is_frozen_stays_put_and_trains_again_afterwards(base):
    head = "head.*" if base is SHARED else "net.head.*"
    train(config(base, stages=stages({}, {"trainable": [head]}, {"frozen": [head]}, {"frozen": None})))
    a, b, c, d = (bits(load(f"results/toy/{stage}")["state_dict"]) for stage in "abcd")
    heads = {key for key in a if "head" in key}
    assert {key for key in a if a[key] != b[key]} == heads  # and so not BatchNorm's statistics
    assert {key for key in a if b[key] != c[key]} == a.keys() - heads
    assert {key for key in a if c[key] != d[key]} == a.keys()
    steps = [int(state["step"]) for _, state in sorted(load("results/toy/d")["optimizer_states"][0]["state"].items())]
    assert steps == [12, 12, 12, 12, 6, 6]


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(StagewiseError, match=r'config.yaml:\d+: frozen\[0\] is "head", .* write "head\.\*"'):
        train(config(frozen=["head"]))


def test_added_parameters_are_named_and_get_fresh_state(caplog):
    folder = train(config(stages=stages({}, {"model": {"extra": True}})))
    assert "New in this stage, and so not loaded: extra.weight, extra.bias" in caplog.text
    states = load(folder.path)["optimizer_states"][0]["state"]
    assert [int(states[number]["step"]) for number in range(8)] == [12] * 6 + [6] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}}, "was AdamW .* is SGD now.*handoff: weights"),
        ({"optimizer": {"amsgrad": True}}, "amsgrad needs state.*handoff: weights"),
        ({"model": {"width": 9}}, r"body.0.weight was \[8, 4\] and is \[9, 4\].*handoff: none.*init"),
    ],
)
def test_what_cannot_carry_over_is_named_with_the_way_out(change, message):
    with pytest.raises(StagewiseError, match=message):
        train(config(stages=stages({}, change)))


def test_init_takes_what_still_fits_from_an_earlier_stage():
    init = [{"from": "stage:a", "into": "net", "ignore": ["net.head.*"]}]
    other = {"model": OWN["model"], "loss": None, "optimizer": None, "handoff": "none", "init": init, "steps": 0}
    train(config(stages=stages({}, other)))
    before, after = (bits(load(f"results/toy/{stage}")["state_dict"]) for stage in "ab")
    assert after["net.body.0.weight"] == before["model.body.0.weight"]
    assert after["net.head.weight"] != before["model.head.weight"]


@pytest.mark.parametrize(
    ("model", "init", "message"),
    [
        ({"extra": True}, {}, "does not fill extra.weight, extra.bias"),
        ({"width": 9}, {}, r"shape: .*\b9\b"),
        ({}, {"into": "bod"}, 'holds no weights. Did you mean "body"'),
        ({}, {"into": "head", "prefix": "", "strict": False}, "fills no weight"),
        ({"extra": True}, {"optional": ["*.weight"]}, "only a part of the optional"),
    ],
)
def test_init_refuses_to_load_silently_in_part(model, init, message):
    with pytest.raises(StagewiseError, match=message):
        train(config(stages=stages({}, {"model": model, "handoff": "none", "init": [{"from": "stage:a", **init}]})))


def test_the_place_in_the_data_survives_a_new_batch_size(monkeypatch):
    read, original = [], toys.Points.__getitem__
    monkeypatch.setattr(toys.Points, "__getitem__", lambda self, i: read.append(i) or original(self, i))
    train(config(stages=stages({"steps": 2}, {"steps": 6, "loader": {"batch_size": 4}})))
    assert sorted(read) == list(range(40))


def test_a_stages_model_and_data_settings_take_effect():
    change = {
        "data": {"count": 16},
        "model": {"dropout": 1.0},
        "steps": None,
        "epochs": 2,
        "optimizer": {"weight_decay": 0},
        "handoff": "weights",
    }
    folder = train(config(stages=stages({}, change)))
    assert journal(folder.path, "epoch end") == [("epoch end", 0, 8), ("epoch end", 1, 10)]
    before, after = (bits(load(f"results/toy/{stage}")["state_dict"]) for stage in "ab")
    assert before["model.head.weight"] == after["model.head.weight"]  # dropout leaves it no input


def test_until_step_behind_a_stage_that_counted_epochs_is_an_error():
    with pytest.raises(StagewiseError, match="until_step is 7, but the stage before has reached step 10"):
        train(config(stages=[{"name": "a", "epochs": 2}, {"name": "b", "until_step": 7}]))


@pytest.mark.parametrize("name", ["step schedule", "own plateau", "stateful stream"])
@pytest.mark.parametrize("longer", [{"steps": 12}, {"epochs": 3}])
def test_a_longer_stage_continues_from_the_shorter_one_and_keeps_it(name, longer, caplog):
    shorter = train(setup(name, stages=[{"name": "a", "steps": 7}]))
    kept = shorter.checkpoint.read_bytes()
    chosen = setup(name, stages=[{"name": "a", **longer}])
    folder = train(chosen)
    assert "Resuming at step 7" in caplog.text
    assert result(folder.path) == uninterrupted(chosen)
    assert shorter.checkpoint.read_bytes() == kept


@pytest.mark.slow
def test_a_longer_stage_starts_over_if_the_module_asked_for_the_length(caplog):
    train(setup("own one-cycle", stages=[{"name": "a", "steps": 7}]))
    folder = train(setup("own one-cycle"))
    assert "Resuming" not in caplog.text
    assert result(folder.path) == uninterrupted(setup("own one-cycle"))


def test_a_shorter_stage_does_not_take_a_later_checkpoint():
    train(config())
    shorter = config(stages=[{"name": "a", "steps": 7}])
    assert result(train(shorter).path) == uninterrupted(shorter)


@pytest.mark.slow
def test_a_module_that_steers_by_validation_is_not_reused_for_another_cadence():
    first = train(setup("own plateau", validation={"every_steps": 1}))
    second = train(setup("own plateau", validation={"every_steps": 4}))
    assert first != second
    assert result(second.path) == uninterrupted(setup("own plateau", validation={"every_steps": 4}))
    assert train(setup("own plateau", validation={"every_steps": 1})).record().attempts == 1


def test_later_stages_count_from_where_a_callback_ended_their_parent():
    stopping = {
        "_target_": "lightning.pytorch.callbacks.EarlyStopping",
        "monitor": "val_loss",
        "min_delta": 9,
        "patience": 1,
    }
    base = config(callbacks=[stopping], validation={"every_steps": 2})
    by_steps = train(config(base, stages=stages({}, {"callbacks": None})))
    by_end = train(config(base, stages=stages({}, {"callbacks": None, "steps": None, "until_step": 12})))
    assert (by_steps.record().step, by_end.record().step) == (10, 12)


def test_the_shared_modules_checkpoint_opens_in_plain_lightning_and_the_module_pickles():
    folder = train(config())
    module = stagewise.SharedModule.load_from_checkpoint(folder.checkpoint, weights_only=True).eval()
    assert (module.hparams.model, module.hparams.optimizer) == (SHARED["model"], SHARED["optimizer"])
    net = toys.Net().eval()
    net.load_state_dict({key.removeprefix("model."): value for key, value in load(folder.path)["state_dict"].items()})
    inputs = torch.randn(5, 4)
    assert torch.equal(module(inputs), net(inputs))
    assert torch.equal(pickle.loads(pickle.dumps(module))(inputs), net(inputs))


def test_a_users_checkpoint_opens_and_trains_on_in_plain_lightning():
    import lightning.pytorch as pl

    path = Path.cwd() / train(config(OWN, stages=[{"name": "a", "epochs": 2}])).checkpoint
    module = toys.Algorithm.load_from_checkpoint(path, weights_only=True)
    assert module.hparams == {"cfg": {"lr": 0.01}}
    assert module.cfg.lr == 0.01
    assert bits(module.state_dict()) == bits(load(path.parent)["state_dict"])
    with elsewhere("plain"):
        trainer = pl.Trainer(max_epochs=3, logger=False, enable_progress_bar=False, accelerator="cpu")
        trainer.fit(module, torch.utils.data.DataLoader(toys.Points(), 8), ckpt_path=path, weights_only=True)
    assert trainer.global_step == 15


def test_a_hand_off_to_a_model_that_ties_two_weights_is_refused_and_its_advice_works():
    untied, tied = config(model={"_target_": "gadgets.Mirrored", "tied": False}), {"model": {"tied": True}, "steps": 0}
    with pytest.raises(StagewiseError, match=r"first.weight and second.weight.*\[second.weight\]"):
        train(config(untied, stages=stages({}, tied)))
    advised = {**tied, "handoff": "none", "init": {"from": "stage:a", "ignore": ["second.weight"]}}
    train(config(untied, stages=stages({}, advised)))
    before, after = (bits(stagewise.read_weights(f"results/toy/{stage}")) for stage in "ab")
    assert after == {**before, "second.weight": before["first.weight"]}


SPANNING = {
    "LinearLR": {"start_factor": 1, "end_factor": 0, "total_iters": "${steps}"},
    "CosineAnnealingLR": {"T_max": "${steps}"},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": "${steps}"},
}


@pytest.mark.parametrize("name", SPANNING)
def test_a_schedule_that_reads_the_stages_length_starts_again_in_a_stage_of_equal_length(name):
    optimizer = torch.optim.AdamW([torch.zeros(1)], 0.01)
    arguments = {key: 6 if value == "${steps}" else value for key, value in SPANNING[name].items()}
    reference, expected = getattr(torch.optim.lr_scheduler, name)(optimizer, **arguments), []
    for _ in range(6):
        expected += reference.get_last_lr()
        optimizer.step()
        reference.step()
    train(config(scheduler=scheduler(name, **SPANNING[name]), stages=stages({}, {})))
    assert rates("a") == rates("b") == pytest.approx(expected)


def test_a_schedule_with_the_same_number_written_out_goes_on_and_has_a_folder_of_its_own():
    spanning = train(config(scheduler=scheduler("LinearLR", **SPANNING["LinearLR"]), stages=stages({}, {})))
    written = scheduler("LinearLR", **{**SPANNING["LinearLR"], "total_iters": 6})
    assert train(config(scheduler=written, stages=stages({}, {}))) != spanning
    assert rates("b") == [0] * 6


@pytest.mark.parametrize("as_lambda", [False, True])
def test_a_modules_own_schedule_starts_again_if_it_gets_the_length_as_an_argument(as_lambda):
    model = {"_target_": "gadgets.Annealed", "total": "${vars.total}", "as_lambda": as_lambda}
    train(config(OWN, model=model, vars={"total": "${steps}"}, stages=stages({}, {})))
    assert rates("a") == rates("b") == pytest.approx([0.06, 0.05, 0.04, 0.03, 0.02, 0.01])


@pytest.mark.parametrize(("kind", "steps"), [("through self", 6), ("through self", 4), ("halved", 6)])
def test_a_schedule_that_may_hide_the_stages_length_is_refused_where_it_would_run_past_its_end(kind, steps):
    model = {"_target_": "gadgets.HidesItsLength", "total": "${steps}", "kind": kind}
    with pytest.raises(StagewiseError, match="does not show whether it depends on that"):
        train(config(OWN, model=model, stages=stages({}, {"steps": steps})))


@pytest.mark.parametrize(
    ("kind", "expected"), [("halved", [1, 0.5, 0, 0]), ("unrelated", [2**-n for n in (6, 7, 8, 9)])]
)
def test_another_length_shows_whether_a_schedule_depends_on_it(kind, expected):
    model = {"_target_": "gadgets.HidesItsLength", "total": "${steps}", "kind": kind}
    train(config(OWN, model=model, stages=stages({}, {"steps": 4})))
    assert rates("b") == pytest.approx([0.06 * factor for factor in expected])


@pytest.mark.parametrize(("work", "code"), [("work", "lib"), ("ml-packages/work", "ml-packages/work")])
def test_a_longer_stage_starts_over_after_an_edit_to_code_wherever_it_lies(work, code, monkeypatch, caplog):
    for folder in (work, code):
        Path(folder).mkdir(parents=True, exist_ok=True)
    (file := Path(code, "edited.py").absolute()).write_text("from toys import Net\n")
    monkeypatch.syspath_prepend(file.parent)
    monkeypatch.chdir(work)
    try:
        train(config(model="edited.Net", stages=stages({"steps": 2})))
        train(config(model="edited.Net", stages=stages({"steps": 3})))
        file.write_text("from toys import Net\n\nNet = Net if True else None\n")
        train(config(model="edited.Net", stages=stages({"steps": 4})))
    finally:
        del sys.modules["edited"]
    assert re.findall(r"(?:Training from|Resuming at) step (\d+)", caplog.text) == ["0", "2", "0"]
