import pytest

from harness import config, plan, write
from stagewise.config.load import load_config
from stagewise.errors import ConfigError

HEAD = """\
model: {_target_: toys.Net, width: 8, layers: [1, 2]}
data: {_target_: toys.Points}
loader: {batch_size: 8}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3, eps: 1e-6}
stages:
  - {name: a, steps: 2e3}
"""


def stages(more="", overrides=()):
    write(HEAD + more)
    return load_config(overrides=overrides).stages


def test_overrides_accumulate_mappings_merge_and_lists_replace():
    *_, last = stages("  - {name: b, steps: 1, model: {layers: [3]}}\n  - {name: c, steps: 1, model: {width: 9}}")
    assert last.settings.model == {"_target_": "toys.Net", "width": 9, "layers": [3]}
    assert (last.start, last.end) == (2001, 2002)


def test_another_target_replaces_and_null_removes():
    _, b, c = stages(
        "  - {name: b, steps: 1, optimizer: {_target_: torch.optim.SGD, lr: 1}, handoff: weights}\n"
        "  - {name: c, steps: 1, optimizer: null}"
    )
    assert b.settings.optimizer == {"_target_": "torch.optim.SGD", "lr": 1}
    assert (c.settings.optimizer, c.settings.handoff) == (None, "full")


def test_references_resolve_for_each_stage_after_merging(monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    a, b = stages(
        "  - {name: b, until_step: 2500, model: {width: 9}}\n"
        'vars: {width: "${model.width}", text: "w${.width}", steps: "${steps}", root: ${oc.env:ROOT}, raw: \'\\${x}\'}'
    )
    assert a.settings.vars == {"width": 8, "text": "w8", "steps": 2000, "root": "/data", "raw": "${x}"}
    assert b.settings.vars == {"width": 9, "text": "w9", "steps": 500, "root": "/data", "raw": "${x}"}


def test_a_split_overrides_arguments_or_the_target_or_is_absent():
    splits = "{training: {count: 3}, validation: {_target_: toys.Stream}, test: null}"
    settings = stages(f"  - {{name: b, steps: 1, data: {{noise: 0, splits: {splits}}}}}")[1].settings
    assert settings.split("training") == {"_target_": "toys.Points", "noise": 0, "count": 3}
    assert settings.split("validation") == {"_target_": "toys.Stream"}
    assert not settings.has_split("test")


def test_command_line_overrides_merge_into_the_file():
    (stage,) = stages(overrides=["seed=3", "optimizer={lr: 3e-4}"])
    assert (stage.settings.seed, stage.settings.optimizer["lr"], stage.settings.optimizer["eps"]) == (3, 3e-4, 1e-6)


@pytest.mark.parametrize(("written", "minutes"), [("90", 90), ("4h", 240), ("1d 2h", 1560), ("1-00:30:00", 1470)])
def test_a_runtime_is_read_in_its_usual_forms(written, minutes):
    assert stages(f"resources: {{runtime: {written}}}")[0].settings.resources.runtime == minutes


@pytest.mark.parametrize(
    ("name", "safe"), [("../../etc", "etc"), ("a b; $(c)", "a_b_c"), ("größe 2", "größe_2"), ("_store", "store")]
)
def test_names_cannot_leave_the_results(name, safe):
    write(HEAD.replace("name: a", f"name: '{name}'") + f"name: '{name}'")
    config = load_config()
    assert (config.name, config.stages[0].name) == (safe, safe)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("optimiser: {}", 'optimiser is not a known key. Did you mean "optimizer"'),
        ("trainer: {precison: 16}", 'trainer.precison is not a known key. Did you mean "precision"'),
        ("trainer: {max_steps: 5}", "Did you mean a stage's until_step"),
        ("  - {name: b, steps: 1, batch_size: 4}", "Did you mean loader.batch_size"),
        ("  - {name: b, until_step: 1500}", 'until_step is 1500, but stage "a" already ends at 2000.\n.*steps: 1500'),
        ("  - {name: b}", "has no length. Give exactly one"),
        ("  - {name: b, steps: 1, epochs: 1}", "has steps and epochs"),
        ("  - {name: b, steps: 1.5}", "steps is '1.5', but should be a whole number"),
        ("  - {name: b, steps: -1}", "steps is '-1'"),
        ("  - {name: b, steps: true}", "should be a number"),
        ("  - {steps: 1}", "has no name"),
        ("  - {name: A!, steps: 1}", "same folder and rule names"),
        ("  - {name: '..', steps: 1}", "needs at least one letter"),
        (f"  - {{name: {'x' * 81}, steps: 1}}", "limit of 80 bytes"),
        ("  - {name: b, steps: 1, loader: {batch_size: 10, micro_batch_size: 4}}", "batch_size of 8 or 12, or a .* 2"),
        ("vars: {a: '${model.widht}'}", 'refers to \\${model.widht}.*Did you mean "width"'),
        ("vars: {a: '${vars.b}', b: '${vars.a}'}", "refers to itself"),
        ("vars: {a: '${oc.env:STAGEWISE_UNSET}'}", "which is not set"),
        ("loss: {target: torch.nn.MSELoss}", "has no _target_"),
        ("resources: {gpu: 2}", 'would have no effect. Did you mean "gpus"'),
        ("resources: {runtime: soon}", "Write minutes, or a duration"),
        ("  - {name: b, steps: 1, trainable: [x], frozen: [y]}", "frozen .*trainable"),
        ("  - {name: b, steps: 1, data: {splits: {val: null}}}", 'Did you mean "validation"'),
        ("  - {name: b, steps: 1, init: {from: 'stage:c'}}", "no earlier stage"),
    ],
)
def test_a_mistake_gets_its_file_line_key_and_remedy(more, message):
    with pytest.raises(ConfigError, match=f"^config/config.yaml:7: .*{message}"):
        stages(more)


def test_a_batch_that_does_not_divide_among_processes_is_refused_with_the_nearest_values():
    with pytest.raises(ConfigError, match="is 8.* 6 processes.*batch_size.* 6 or 12"):
        stages("resources: {gpus: 3, nodes: 2}")


def test_references_that_explode_are_refused():
    levels = "".join(f"  a{n + 1}: '{f'${{.a{n}}}' * 9}'\n" for n in range(30))
    with pytest.raises(ConfigError, match="past the limit"):
        stages("vars:\n  a0: text\n" + levels)


@pytest.mark.parametrize("text", ["", "[]", "name: x", "stages: []"])
def test_a_config_without_stages_is_refused(text):
    write(text)
    with pytest.raises(ConfigError, match="config/config.yaml:1: .*stages"):
        load_config()


@pytest.mark.parametrize(
    ("short", "override", "path"),
    [
        ({"data": "toys.Points"}, {"data": {"noise": 0}}, ["data"]),
        ({"loader": {"collate": "toys.Points"}}, {"loader": {"collate": {"noise": 0}}}, ["loader", "collate"]),
        ({"metrics": {"a": "toys.Points"}}, {"metrics": {"a": {"noise": 0}}}, ["metrics", "a"]),
    ],
)
def test_a_stage_adds_arguments_to_an_object_in_its_short_form(short, override, path):
    found = plan(config(**short, stages=[{"name": "a", "steps": 1, **override}])).stages[0].settings.plain()
    for key in path:
        found = found[key]
    assert found == {"_target_": "toys.Points", "noise": 0}


def test_an_argument_that_is_text_is_replaced_by_a_mapping():
    model = {"_target_": "toys.Net", "loss": "a.b"}
    stage = {"name": "a", "steps": 1, "model": {"loss": {"kind": 1}}}
    assert plan(config(model=model, stages=[stage])).stages[0].settings.model["loss"] == {"kind": 1}
