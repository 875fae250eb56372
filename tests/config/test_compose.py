import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from harness import STORE, command, plan, write
from running import CHECKOUT
from stagewise.config.composing import compositions
from stagewise.config.instantiate import build
from stagewise.errors import ConfigError
from stagewise.workflow.planning import read_plan

TREE = {
    "train.yaml": "defaults: [_self_, {model: small}, {data: points}, {optional local: mine}, {experiment: null}]\n"
    "rate: 0.1\nneeded: ???\nunknown: ${nobody:1}\ntrainer: {max_epochs: 2}\n",
    "model/small.yaml": "_target_: toys.Algorithm\ncfg:\n  lr: ${rate}\n  width: 4\n  norm: true\n",
    "model/wide.yaml": "defaults: [small, _self_]\ncfg: {width: 32}\n",
    "data/points.yaml": "_target_: toys.Loaders\nbatch_size: 8\n",
    "experiment/hard.yaml": "# @package _global_\ndefaults: [{override /model: wide}]\nrate: 1e-3\n",
}


@pytest.fixture(autouse=True)
def tree():
    for name, text in TREE.items():
        write(text, f"configs/{name}")


def composed(*overrides, imports=(), **sections):
    return {
        "compose": {"folder": "configs", "name": "train", "overrides": list(overrides), "imports": list(imports)},
        "model": "${composed.model}",
        "data": "${composed.data}",
        "stages": [{"name": "a", "steps": 2}],
        **sections,
    }


def by_hydra(*overrides):
    with hydra.initialize_config_dir(str(Path("configs").absolute()), version_base=None):
        return OmegaConf.to_container(hydra.compose("train", list(overrides)).model, resolve=True)


def models(settings):
    return [stage.settings.model for stage in plan(settings).stages]


def test_each_stage_has_what_hydra_composes_from_the_overrides_of_its_line():
    first, second, third = ["model=wide", "+model.cfg.sizes=[1,2]"], ["experiment=hard"], ["~model.cfg.norm", "rate=5"]
    stages = [
        {"name": "a", "epochs": "${composed.trainer.max_epochs}"},
        {"name": "b", "steps": 1, "compose": {"overrides": second}},
        {"name": "c", "steps": 1, "compose": {"overrides": third}},
        {"name": "d", "steps": 1, "parent": "a"},
    ]
    lines = [first, first + second, first + second + third, first]
    assert models(composed(*first, stages=stages)) == [by_hydra(*line) for line in lines]
    assert plan(composed(*first, stages=stages)).stages[0].settings.epochs == 2


@pytest.mark.slow
def test_only_the_values_that_are_referred_to_count(caplog):
    written = {"model": by_hydra(), "data": {"_target_": "toys.Loaders", "batch_size": 8}}
    expected = plan({**written, "stages": composed()["stages"]}).stages[0].fingerprint
    assert plan(composed()).stages[0].fingerprint == expected
    assert plan(composed("rate=0.2")).stages[0].fingerprint != expected
    assert caplog.text == ""
    assert plan(composed("trainer.max_epochs=9")).stages[0].fingerprint == expected
    assert 'compose.overrides[0] is "trainer.max_epochs=9", which has no effect' in caplog.text


def test_mappings_and_sweeps_merge_into_a_composed_part():
    stages = [
        {"name": "a", "steps": 1},
        {"name": "b", "steps": 1, "model": {"cfg": {"width": 6}}},
        {"name": "c", "steps": 1, "model": {"cfg": {"norm": "${model.cfg.width}"}}},
        {"name": "d", "steps": 1, "model": {"_target_": "toys.ByHand"}},
    ]
    settings = composed("model.cfg.lr=???", model={"<<": "${composed.model}", "cfg": {"lr": 3}}, stages=stages)
    assert [model.get("cfg") for model in models(settings)] == [
        {"lr": 3, "width": 4, "norm": True},
        {"lr": 3, "width": 6, "norm": True},
        {"lr": 3, "width": 6, "norm": 6},
        None,
    ]
    swept = composed("rate=${vars.rate}", vars={"rate": 1}, sweep={"vars.rate": [1e-5, 2], "model.cfg.width": [5, 6]})
    assert [(model["cfg"]["lr"], model["cfg"]["width"]) for model in models(swept)] == [
        (1e-5, 5),
        (1e-5, 6),
        (2, 5),
        (2, 6),
    ]


def test_what_hydra_makes_up_for_a_run_is_usable_and_counts_in_no_fingerprint(project, monkeypatch):
    lines = [
        "# @package model.cfg",
        "out: ${hydra:runtime.output_dir}/plots",
        "day: on ${now:%Y}",
        "by: ${hydra:job.override_dirname}",
        "files: ${hydra:runtime.cwd}/data",
    ]
    write("\n".join(lines), "configs/local/mine.yaml")
    tasks = {"list": {"shell": "ls ${composed.model.cfg.out}"}}
    made = plan(composed(tasks=tasks))
    stage, task = made.stages[0], made.tasks[0]
    assert stage.settings.model["cfg"]["out"] == f"{STORE.folder(stage.fingerprint).hydra}/plots"
    assert stage.settings.model["cfg"]["day"].removeprefix("on ").isdigit()
    assert stage.settings.model["cfg"]["files"] == "./data"
    assert task.command[1].startswith(str(STORE.folder(task.fingerprint).path.absolute()))

    shutil.copytree("configs", "moved/configs")
    monkeypatch.chdir("moved")
    again = plan(composed("rate=0.1", name="other", tasks=tasks))
    assert again.stages[0].settings.model["cfg"]["by"] == "rate=0.1"
    assert [result.fingerprint for result in again.results] == [result.fingerprint for result in made.results]


RESOLVERS = """
import os, pathlib
from dataclasses import dataclass
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

print("Chatter at import.")
OmegaConf.register_new_resolver("total", lambda: 1 + int(open("number").read()) + len(os.listdir("classes")))

@dataclass
class Typed:
    _target_: str = "builtins.dict"
    where: pathlib.Path = pathlib.Path("a/b")
    text: str = r"\\${kept}"

ConfigStore.instance().store(group="model", name="typed", node=Typed)
"""


@pytest.mark.slow
def test_the_cache_spares_hydra_until_anything_that_it_read_changes(monkeypatch):
    write(RESOLVERS, "mine.py")
    write("10", "number")
    write("", "classes/cat")
    settings = composed("model.cfg.width=${total:}", "model.cfg.norm=${oc.env:NORM,no}", imports=["mine"])
    starts, start = [], compositions._start_hydra
    monkeypatch.setattr(compositions, "_start_hydra", lambda: starts.append(1) or start())

    def values():
        return tuple(models(settings)[0]["cfg"].values())

    assert (values(), values(), len(starts)) == ((0.1, 12, "no"), (0.1, 12, "no"), 1)
    write("20", "number")
    assert values() == (0.1, 22, "no")
    write("", "classes/dog")
    assert values() == (0.1, 23, "no")
    write(RESOLVERS.replace("1 + int", "101 + int"), "mine.py")
    assert values() == (0.1, 123, "no")
    monkeypatch.setenv("NORM", "yes")
    assert values() == (0.1, 123, "yes")
    write("# @package _global_\nrate: 7", "configs/local/mine.yaml")
    assert (values(), values(), len(starts)) == ((7, 123, "yes"), (7, 123, "yes"), 6)
    assert "mine" not in sys.modules


def test_a_structured_config_keeps_its_paths_and_its_text():
    write(RESOLVERS, "mine.py")
    assert build(models(composed("model=typed", imports=["mine"]))[0]) == {"where": Path("a/b"), "text": "${kept}"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (composed(seed="${composed.needed}"), r"configs/train.yaml:3: needed is \?\?\?"),
        (composed(seed="${composed.unknown}"), "configs/train.yaml:4: unknown cannot .* compose.imports"),
        (composed("~rate"), "configs/model/small.yaml:3: model.cfg.lr cannot be resolved"),
        (composed(model="${composed.modle}"), 'not set in the composed config. Did you mean "model"'),
        (composed("model=huge"), r"config.yaml:1: compose fails for configs/train: .*model/huge"),
        (composed(imports=["absent"]), "absent, in imports, cannot be imported"),
        (composed(compose={"folder": "conf"}), 'compose.folder is "conf".*folder'),
        (composed(compose={"override": []}), 'compose.override is not a known key. Did you mean "overrides"'),
        (composed(compose=None), "model refers to .* add compose"),
        (composed(defaults=["_self_"]), "defaults is not a known key. Leave Hydra's files"),
        (composed("+w=${now:%S}", init="${composed.w}"), "init names a file by the time"),
    ],
)
def test_a_mistake_is_named_with_its_file(settings, message):
    with pytest.raises(ConfigError, match=message):
        plan(settings)


def test_broken_yaml_in_the_tree_is_named():
    write("a: [1\nb: 2", "configs/data/points.yaml")
    with pytest.raises(ConfigError, match=r'data/points.yaml", line 1'):
        plan(composed())


@pytest.mark.parametrize("conversion", ["none", "partial", "object", "all"])
def test_convert_gives_the_mappings_that_hydra_gives(conversion):
    inner = {"_target_": "types.SimpleNamespace", "options": {"a": 1}}
    spec = {"_target_": "types.SimpleNamespace", "_convert_": conversion, "options": {"a": {"b": 1}}, "inner": inner}
    kinds = [
        (type(made.options), type(made.options["a"]), type(made.inner.options))
        for made in (build(spec), hydra.utils.instantiate(spec))
    ]
    assert kinds[0] == kinds[1]


@pytest.mark.slow
def test_init_writes_a_config_for_a_project_and_says_what_became_of_each_trainer_key(monkeypatch):
    shutil.copytree(CHECKOUT / "examples/hydra", "spirals", ignore=shutil.ignore_patterns("config", "results", ".*"))
    trainer = Path("spirals/configs/trainer/default.yaml")
    trainer.write_text(trainer.read_text() + "accumulate_grad_batches: 2\nsync_batchnorm: true\n")
    output = command("init", "--from-hydra", "spirals")
    assert [key for key in OmegaConf.load(trainer) if f"\ntrainer.{key}: " not in output] == []
    assert "trainer.sync_batchnorm: LEFT OUT" in output
    assert "needs a fix" not in output
    monkeypatch.chdir("spirals")
    settings = read_plan(STORE).stages[0].settings
    assert settings.model["net"]["inner_width"] == 128
    assert settings.untracked == ["data.num_workers", "data.pin_memory"]
    assert (settings.epochs, settings.validation.every_epochs, settings.trainer.gradient_clip_val) == (10, 1, 1)
    assert (settings.loader.batch_size, settings.loader.micro_batch_size) == (128, 64)
    assert "already holds" in command("init", "--from-hydra", "configs", ok=False)


def test_init_keeps_out_of_a_tree_that_is_called_config():
    Path("configs").rename("config")
    Path("config/train.yaml").rename("config/config.yaml")
    before = sorted(Path("config").rglob("*"))
    assert "snakemake --cores 2 --configfile stagewise.yaml" in command("init", "--from-hydra", "config")
    assert sorted(Path("config").rglob("*")) == before
    assert read_plan(STORE, [Path("stagewise.yaml")]).stages[0].settings.model["cfg"]["lr"] == 0.1


def test_planning_imports_neither_hydra_nor_torch():
    write(composed())
    code = "import sys; from stagewise.config.load import load_config; load_config(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"stagewise", "hydra", "torch"} & set(imported) == {"stagewise"}
