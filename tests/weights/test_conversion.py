import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import gadgets
import toys
from harness import bits, command, config, plan, run_job, train
from stagewise.weights.formats import safetensors_writer


def test_tied_strided_scalar_bool_and_bf16_tensors_survive():
    source, model = gadgets.Tied(), gadgets.Tied()
    torch.save({"state_dict": source.state_dict(), "global_step": 5}, "a.ckpt")
    command("convert", "a.ckpt", "a.safetensors")
    model.load_state_dict(load_file("a.safetensors"))
    assert bits(model.state_dict()) == bits(source.state_dict())
    assert safe_open("a.safetensors", "pt").metadata() == {"format": "pt", "origin": "a.ckpt", "step": "5"}


def test_a_dtype_a_submodule_and_shards_can_be_chosen(monkeypatch):
    monkeypatch.setattr(safetensors_writer, "_BLOCK", 5)
    torch.save((source := toys.Net()).state_dict(), "a.pt")
    command("convert", "a.pt", "out", "--dtype", "bfloat16", "--submodule", "body", "--shard-mb", "0.00007")
    places = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 1
    assert bits({key: load_file(f"out/{name}")[key] for key, name in places.items()}) == bits(
        dict(source.body.bfloat16().state_dict())
    )


def test_the_export_rule_takes_the_same_choices():
    chosen = config(export={"dtype": "float16", "submodule": "head"})
    train(chosen)
    run_job("export", plan(chosen).stages[0])
    assert {
        key: value.dtype for key, value in load_file("results/toy/a/export/model.safetensors").items()
    } == dict.fromkeys(["weight", "bias"], torch.float16)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.safetensors"], "is the source itself"),
        (["."], "exists"),
        (["b.safetensors", "--submodule", "hed"], 'Did you mean "head"'),
        (["b.safetensors", "--dtype", "int4"], "float16, bfloat16, float32"),
        (["b.safetensors", "--shard-mb", "1"], "Shards need a folder"),
        (["out", "--shard-mb", "0.0001"], "complex128, which safetensors cannot hold"),
    ],
)
def test_a_refused_conversion_leaves_nothing(words, message):
    torch.save({**toys.Net().state_dict(), "z": torch.ones(1, dtype=torch.complex128)}, "a.safetensors")
    assert message in command("convert", "a.safetensors", *words, ok=False)
    assert [path.name for path in Path().iterdir()] == ["a.safetensors"]


def test_inspect_and_diff_say_what_is_there():
    state = toys.Net().state_dict()
    torch.save({"model": state, "epoch": 2}, "a.pt")
    other = {**state, "head.bias": state["head.bias"] + 0.5, "head.weight": torch.ones(2), "new": torch.ones(1)}
    torch.save({f"net.{key}": value for key, value in other.items() if key != "body.0.bias"}, "b.pt")
    assert "model: 9 tensors, 100 values (float32, int64)" in command("inspect", "a.pt")
    assert json.loads(command("inspect", "a.pt", "--json"))["weights"]["model"]["head.bias"]["shape"] == [3]
    lines = command("diff", "a.pt", "b.pt")
    for expected in (
        '"" in A is "net." in B',
        "~ head.bias  by up to 0.5",
        "shape [3, 8] -> [2]",
        "- body.0.bias",
        "+ net.new",
    ):
        assert expected in lines
    assert lines.endswith("6 equal, 2 different, 1 only in A, 1 only in B.\n")
