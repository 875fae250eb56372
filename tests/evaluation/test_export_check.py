"""No file is left that gives another answer than training has recorded."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import toys
from harness import config, plan, run_all, run_job, train
from stagewise import StagewiseError
from stagewise.evaluation import export_check

UNEVALUATED = {"_target_": "toys.Points", "splits": {"validation": None, "test": None}}


def drifting():
    """Its state is an iterator in a closure, which nothing can save."""
    model, steps = toys.Net(), itertools.count()

    def shift(module, inputs, output):
        if module.training:
            next(steps)
        return output + int(repr(steps).strip("count()"))

    model.register_forward_hook(shift)
    return model


def large():
    model = toys.Net()
    model.register_buffer("limit", torch.tensor(1e6))
    return model


def partly_compiled():
    model = toys.Net()
    model.head = torch.compile(model.head, backend="eager")
    return model


@pytest.mark.parametrize(
    ("rule", "sections"),
    [
        ("convert", {"data": UNEVALUATED}),
        ("convert", {"export": {"publish": "org/mine"}}),
        ("export", {"export": {"dtype": "bfloat16"}}),
        pytest.param("onnx", {"export": {"onnx": True}}, marks=pytest.mark.slow),
    ],
)
def test_a_model_with_state_that_nothing_can_save_is_not_exported(rule, sections):
    folder = train(chosen := config(model=f"{__name__}.drifting", **sections))
    (stage,) = plan(chosen).stages
    if rule == "onnx":
        run_job("convert", stage)
    with pytest.raises(StagewiseError, match="is not the one that was trained"):
        run_job(rule, stage)
    assert [file.name for file in folder.path.rglob("model.*")] == (["model.safetensors"] if rule == "onnx" else [])


def test_a_file_that_an_evaluation_will_check_costs_no_rebuilding(monkeypatch):
    monkeypatch.delattr(export_check.ExportCheck, "rebuild")
    assert "convert_a" in run_all(config())
    with pytest.raises(StagewiseError, match="is not the one that was trained"):
        run_all(config(model=f"{__name__}.drifting"))


def test_it_needs_no_torch_either():
    code = "import sys, stagewise.evaluation.stage_exports; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_type_that_cannot_hold_the_weights_fails():
    assert "export_a" in run_all(config(model=f"{__name__}.large", export={"dtype": "bfloat16"}))
    with pytest.raises(StagewiseError, match="trained values of limit. If export.dtype"):
        run_all(config(model=f"{__name__}.large", export={"dtype": "float16"}))


def test_compiling_leaves_no_trace_in_the_keys():
    run_all(config(model=f"{__name__}.partly_compiled", export={"submodule": "head"}))
    toys.Net().load_state_dict(load_file("results/toy/a/model.safetensors"))
    toys.Net().head.load_state_dict(load_file(Path("results/toy/a/export/model.safetensors")))
