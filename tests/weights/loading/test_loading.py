import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import gadgets
import toys
from harness import bits, config, evaluate, load, plan, result, train, train_through, uninterrupted
from stagewise import StagewiseError, load_weights


def save(state, prefix=""):
    torch.save({prefix + key: value for key, value in state.items()}, "a.pt")
    return "a.pt"


def same(a, b):
    return bits(a.state_dict()) == bits(b.state_dict())


@pytest.mark.parametrize(("old", "new"), [("", ""), ("model.net.", ""), ("", "net."), ("ema.module.", "net.")])
def test_prefixes_are_found(old, new):
    source, inner = toys.Net(), toys.Net()
    report = load_weights(nn.ModuleDict({"net": inner}) if new else inner, save(source.state_dict(), old))
    assert (report.source_prefix, report.target_prefix) == (old.replace("module.", ""), new)
    assert same(source, inner)


def test_a_tie_lists_its_answers_and_can_be_decided():
    source, model = nn.ModuleDict({"student": toys.Net(), "teacher": toys.Net()}), toys.Net()
    with pytest.raises(StagewiseError, match='2 ways: "student." as "", "teacher." as ""'):
        load_weights(model, save(source.state_dict()))
    report = load_weights(model, "a.pt", prefix="teacher")
    assert same(source["teacher"], model)
    assert "student.head.bias" in report.unexpected


def test_shapes_decide_between_equal_names():
    source, model = nn.ModuleDict({"small": toys.Net(4), "large": toys.Net(8)}), toys.Net(8)
    assert load_weights(model, save(source.state_dict())).source_prefix == "large."


def test_renames_replace_whole_parts():
    source, model = toys.Net(), toys.Net()
    state = {
        key.replace("head", "fc").replace("body.", "layers.").replace(".0.", ".0.dense."): value
        for key, value in source.state_dict().items()
    }
    load_weights(model, save(state), rename={"fc": "head", "layers.*.dense": "body.*", "layers": "body"})
    assert same(source, model)
    with pytest.raises(StagewiseError, match='rename "f".* key'):
        load_weights(model, "a.pt", rename={"f": "head"})


def test_tied_weights_saved_once_fill_both_names_and_stay_tied():
    source, model = gadgets.Tied(), gadgets.Tied()
    report = load_weights(
        model, save({key: value for key, value in source.state_dict().items() if key != "head.weight"})
    )
    assert (report.tied, report.missing) == (["head.weight"], [])
    assert model.head.weight is model.embed.weight
    assert same(source, model)


def test_the_report_names_all_that_was_not_loaded_as_it_is():
    state = {
        **toys.Net().state_dict(),
        "head.bias": torch.ones(9),
        "mean": torch.ones(1),
        "junk": torch.ones(1),
        "note": 1,
    }
    state["head.weight"] = state["head.weight"].half()
    report = load_weights(toys.Net(extra=True), save(state), strict=False, ignore="mean")
    assert (report.missing, report.unexpected, report.ignored) == (["extra.weight", "extra.bias"], ["junk"], ["mean"])
    assert report.other_shape == {"head.bias": "[9] in the source, [3] in the model"}
    assert (report.cast, report.skipped) == ({"head.weight": "float16 to float32"}, ["note"])


@pytest.mark.parametrize(
    ("model", "state", "options", "message"),
    [
        (
            toys.Net(),
            {"fc.weight": torch.ones(3, 8), "x.y": torch.ones(1), "z": torch.ones(1)},
            {"strict": False},
            "fills no weight",
        ),
        (toys.Net(extra=True), toys.Net().state_dict(), {}, "does not fill extra.weight"),
        (toys.Net(9), toys.Net().state_dict(), {}, r"body.0.weight is \[8, 4\] in the source, \[9, 4\] in the model"),
        (gadgets.Tied(), {**gadgets.Tied().state_dict(), "head.weight": torch.ones(5, 4)}, {}, "which the model ties"),
        (toys.Net(), toys.Net().state_dict(), {"optional": "memory.*"}, "matches no key"),
    ],
)
def test_a_failed_load_changes_no_weight(model, state, options, message):
    before = bits(model.state_dict())
    with pytest.raises(StagewiseError, match=message):
        load_weights(model, save(state), **options)
    assert bits(model.state_dict()) == before


def test_several_entries_load_several_submodules_and_no_steps_only_evaluate():
    body, head = toys.Net(), toys.Net().eval()
    torch.save({"model": body.body.state_dict()}, "body.pt")
    safetensors.torch.save_file(head.state_dict(), "head.safetensors")
    init = [{"from": "body.pt", "into": "body"}, {"from": "head.safetensors", "into": "head"}]
    found = evaluate(config(init=init, optimizer=None, stages=[{"name": "a", "steps": 0}]))
    head.body, points = body.body.eval(), toys.Points("validation")
    assert found == {
        "step": 0,
        "metrics": {"loss": pytest.approx(nn.functional.cross_entropy(head(points.inputs), points.targets).item())},
    }
    loads = json.loads(Path("results/toy/a/init.json").read_text())["loads"]
    assert [(entry["source_prefix"], entry["target_prefix"]) for entry in loads] == [("", "body."), ("head.", "head.")]


def grafted(source, steps=0):
    return config(
        model="gadgets.Grafted",
        init={"from": str(Path(source).absolute()), "optional": "modulation.*"},
        zero={"keys": "modulation.*", "chunks": 3, "at": [1], "if_not_loaded": True},
        checkpoint={"every_steps": 1},
        stages=[{"name": "a", "steps": steps}],
    )


def test_zeroed_gates_leave_the_output_unchanged_and_trained_ones_are_left_alone():
    base, model, inputs = toys.Net(dropout=0, norm=False), gadgets.Grafted(), torch.randn(5, 4)
    load_weights(model, train(grafted(save(base.state_dict()))).checkpoint)
    assert torch.equal(model(inputs), base(inputs))
    assert (model.modulation.bias == 0).tolist() == [False] * 3 + [True] * 3 + [False] * 3
    load_weights(model, train(grafted(save(gadgets.Grafted().state_dict()))).checkpoint)
    assert model.modulation.bias.all()


def test_init_and_zero_are_not_applied_again_on_a_resume():
    chosen = grafted(save(toys.Net(dropout=0, norm=False).state_dict()), steps=6)
    assert result(train_through(chosen, "on_train_batch_start 3 crash").path) == uninterrupted(chosen)


def test_zero_wins_over_a_hand_off_and_refuses_uneven_chunks():
    stages = [{"name": "a", "steps": 2}, {"name": "b", "steps": 0, "zero": {"keys": "head.*"}}]
    assert not load(train(config(stages=stages)).path)["state_dict"]["model.head.weight"].any()
    with pytest.raises(StagewiseError, match=r"cannot cut head.weight, of shape \[3, 8\], into 2 equal chunks"):
        train(config(zero={"keys": "head.*", "chunks": 2, "at": 0}))


def test_a_local_source_counts_by_content():
    before = plan(config(init=save(toys.Net().state_dict()))).stages[0].fingerprint
    Path("a.pt").rename("b.pt")
    assert plan(config(init="b.pt")).stages[0].fingerprint == before
    assert plan(config(init=save(toys.Net().state_dict()))).stages[0].fingerprint != before


@pytest.mark.parametrize("source", ["checkpoints/run/lst.pt", "chekpoints/run/last.pt", "./other/run/last.pt"])
def test_a_mistyped_local_path_is_reported_as_that(source):
    Path("checkpoints/run").mkdir(parents=True)
    Path("checkpoints/run/last.pt").touch()
    with pytest.raises(StagewiseError, match=rf"config.yaml:\d+: init.* {source} does not exist"):
        plan(config(init=source))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("forms", [(nn.utils, nn.utils.parametrizations), (nn.utils.parametrizations, nn.utils)])
def test_a_normalised_weight_loads_under_either_of_pytorchs_names(norm, forms):
    source, model = (nn.Sequential(getattr(form, norm)(nn.Linear(4, 5)), nn.Linear(5, 2)).eval() for form in forms)
    report = load_weights(model, save(source.state_dict(), "generator."))
    assert (report.missing, report.unexpected) == ([], [])
    inputs = torch.randn(3, 4)
    torch.testing.assert_close(model(inputs), source(inputs))


def test_the_advice_for_weights_under_other_names_is_a_rename():
    state = {key.replace("head", "fc"): value for key, value in toys.Net().state_dict().items()}
    with pytest.raises(StagewiseError, match="fc.weight, fc.bias.* rename.* optional or ignore"):
        load_weights(toys.Net(), save(state))
