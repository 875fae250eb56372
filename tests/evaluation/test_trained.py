import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stagewise
import toys
from harness import config, launch, load, result, run_all, train, train_through

TEACHER = {"_target_": "stagewise.Trained", "folder": "${result:base}"}
BASE = {"name": "base", "steps": 6}


def with_student(teacher=TEACHER, kind="Distilled", **more):
    model = {"_target_": f"chores.{kind}", "teacher": teacher}
    student = {"name": "student", "parent": "none", "steps": 6, "model": model, "loss": None, **more}
    return config(stages=[BASE, student], checkpoint={"every_steps": 1})


@pytest.fixture
def teacher():
    run_all(config(stages=[BASE]))
    return stagewise.Trained("results/toy/base")


def test_a_student_has_the_bits_of_one_with_a_teacher_made_by_hand_also_through_a_kill(teacher):
    by_hand = with_student({"_target_": "chores.teacher_from_file", "path": "results/toy/base/model.safetensors"})
    expected = result(train(by_hand).path)
    assert result(train_through(with_student(), "on_train_batch_start 3 crash").path) == expected


@pytest.mark.parametrize("more", [{}, {"kind": "OwnDistilled", "optimizer": None}, {"ema": {"decay": 0.9}}])
def test_a_teacher_adds_nothing_to_a_checkpoint_or_an_export(more, caplog):
    assert {"validate_student", "test_base"} < set(run_all(with_student(**more)))
    theirs = load("results/toy/base")["state_dict"]["model.head.weight"].numpy().tobytes()
    assert theirs not in Path("results/toy/student/checkpoint.ckpt").read_bytes()
    assert {key.partition(".")[0] for key in load_file("results/toy/student/model.safetensors")} == {"student"}
    assert [
        record.message
        for record in caplog.records
        if record.levelname == "WARNING" and "test split" not in record.message
    ] == []
    assert isinstance(stagewise.load("results/toy/student").teacher, stagewise.Trained)


def test_it_gives_its_models_tensors_and_hides_them_from_its_owner(teacher):
    stored = load_file("results/toy/base/model.safetensors")
    name, _ = next(toys.Net().named_parameters())
    assert torch.equal(next(teacher.parameters()), stored[name])
    assert {*dict(teacher.named_parameters()), *dict(teacher.named_buffers())} == set(stored)
    owner = torch.nn.Sequential(teacher)
    assert [*owner.parameters(), *owner.buffers(), *owner.state_dict()] == []


def test_it_is_frozen_and_stays_in_eval_mode(teacher):
    net = toys.Net().eval()
    net.load_state_dict(load_file("results/toy/base/model.safetensors"))
    owner = torch.nn.Sequential(teacher).train().requires_grad_(True)
    inputs = torch.randn(5, 4, requires_grad=True)
    assert torch.equal(owner(inputs), net(inputs))
    owner(inputs).sum().backward()
    assert inputs.grad.abs().sum() > 0
    assert (list(owner.parameters()), owner.state_dict(), teacher.head.weight.grad) == ([], {}, None)


def test_it_follows_its_owner_to_a_dtype_and_a_device(teacher):
    owner = copy.deepcopy(torch.nn.Sequential(teacher))
    assert owner.double()(torch.randn(5, 4).double()).dtype == torch.float64
    assert owner.to("meta")(torch.empty(5, 4, device="meta", dtype=torch.float64)).is_meta


@pytest.mark.slow
def test_it_works_on_two_processes(teacher):
    sections = {"loader": {"micro_batch_size": 4}}
    one = load(train(with_student(**sections)).path)["state_dict"]
    two = load(launch(with_student(**sections, version="2", resources={"processes": 2})).path)["state_dict"]
    torch.testing.assert_close(two, one)
