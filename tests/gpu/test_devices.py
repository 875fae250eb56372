"""Results on a GPU: their values, their files, and moves between devices. The CPU gives the right values."""

import csv
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import on_gpu
import stagewise
from gpu_setups import CAUSAL, LOGGING, TAGGER, on_gpus
from harness import config, elsewhere, launch, load, result, rows, run_all, stop_at, train, train_through, uninterrupted
from stagewise.runtime import devices

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*PYTHONHASHSEED")]

IN_EVAL = {"modes": {"trainable": "eval"}}  # as each device has its own dropout masks
FOLDER = Path("results/toy/a")


def error_of(model, split="validation"):
    sentences = on_gpu.Sentences(split)
    return functional.cross_entropy(model(sentences.tokens), sentences.labels).item()


def assert_close_to_cpu(settings, folder):
    with elsewhere("on-cpu"):
        expected = load(train(config(settings, resources=None, loader={"micro_batch_size": None})).path)
    torch.testing.assert_close(load(folder.path)["state_dict"], expected["state_dict"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", ["on_gpu.Causal", "on_gpu.Masking", "on_gpu.MaskingData", "on_gpu.ReplacingData"])
def test_labels_are_counted_as_the_loss_sees_them(model):
    chosen = config(CAUSAL, model=model, **IN_EVAL)
    assert_close_to_cpu(chosen, train(chosen))


def test_class_weights_are_counted_as_the_loss_sees_them():
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "weight": {"_target_": "torch.ones", "size": [11]}}
    chosen = config(TAGGER, loss=loss, callbacks=["on_gpu.Reweighting"], **IN_EVAL)
    assert_close_to_cpu(chosen, train(chosen))


@pytest.mark.skipif("CUDA_EMULATOR" not in os.environ, reason="a real GPU could not be used afterwards")
def test_a_host_copy_that_no_longer_holds_stops_the_process():
    labels = torch.arange(4, device="cuda")
    devices.note_host_copy(labels, torch.zeros(4, dtype=torch.long))
    with pytest.raises(RuntimeError, match="changed on the GPU"):
        devices.checked_on_host(labels)


def test_an_operation_that_the_code_guards_still_runs_and_marks_the_stage():
    chosen = config(TAGGER, model="on_gpu.Guarded", loader={"micro_batch_size": None}, **IN_EVAL)
    folder = train(chosen)
    assert "put_" in folder.made_from.nondeterministic
    assert_close_to_cpu(chosen, folder)


def test_two_gpus_log_what_one_logs():
    chosen = config(LOGGING, stages=[{"name": "a", "epochs": 1}], loader={"batch_size": 48, "micro_batch_size": 12})
    assert result(launch(on_gpus(2, chosen)).path) == uninterrupted(chosen)


def test_evaluations_exports_and_predictions_are_those_of_the_trained_model():
    run_all(config(TAGGER, ema={"decay": 0.5}, export={"predictions": ["test"], "dtype": "float32"}))
    exported = on_gpu.Tagger().eval()
    exported.load_state_dict(load_file(FOLDER / "export/model.safetensors"))
    for split in ("validation", "test"):
        loss = json.loads((FOLDER / f"{split}.json").read_text())["metrics"]["loss"]
        assert loss == pytest.approx(error_of(exported, split), rel=1e-4)
        assert loss == pytest.approx(error_of(stagewise.load(FOLDER), split), rel=1e-4)
    first = next(csv.DictReader((FOLDER / "predictions-test.csv").read_text().splitlines()))
    expected = exported(on_gpu.Sentences("test").tokens)[0].flatten().tolist()
    assert [float(value) for name, value in first.items() if name.startswith("output")] == pytest.approx(
        expected, abs=1e-4
    )


def test_an_adapter_resumes_and_is_merged():
    pytest.importorskip("peft")
    lora = {"_target_": "peft.LoraConfig", "r": 2, "target_modules": ["head"], "lora_dropout": 0.1}
    chosen = config(TAGGER, adapter=lora, checkpoint={"every_steps": 1})
    assert result(train_through(chosen, "on_train_batch_start 2 crash").path) == uninterrupted(chosen)
    run_all(chosen)
    merged = on_gpu.Tagger().eval()
    merged.load_state_dict(load_file(FOLDER / "model.safetensors"))
    assert json.loads((FOLDER / "validation.json").read_text())["metrics"]["loss"] == pytest.approx(
        error_of(merged), rel=1e-4
    )
    assert_opens_without_gpu(*FOLDER.glob("*.ckpt"))


def test_a_teacher_knows_its_device():
    teacher = train(config(LOGGING, resources=None, name="teacher")).path.resolve()
    assert stagewise.Trained(teacher).cuda().device.type == "cuda"
    model = {"_target_": "on_gpu.Student", "teacher": {"_target_": "stagewise.Trained", "folder": str(teacher)}}
    chosen = config(TAGGER, model=model, **IN_EVAL)
    assert_close_to_cpu(chosen, train(chosen))


def test_recovery_skips_the_step_that_it_skips_on_the_cpu(caplog):
    data = {"_target_": "on_gpu.Poisoned", "bad": 20}
    chosen = config(TAGGER, model={"_target_": "toys.Net", "norm": False}, data=data, **IN_EVAL)
    chosen = config(
        chosen, loader={"shuffle": False}, trainer={"log_every_steps": 4}, recovery={"back_steps": 1, "skip_steps": 3}
    )
    folder = train(config(chosen, checkpoint={"every_steps": 2}))
    assert "Rollback 1" in caplog.text
    assert_close_to_cpu(config(chosen, checkpoint={"every_steps": 2}), folder)


def assert_opens_without_gpu(*files):
    places = set()
    for file in files:
        torch.load(file, map_location=lambda storage, place: places.add(place) or storage, weights_only=True)
    assert places == {"cpu"}


def test_all_checkpoints_open_without_a_gpu():
    folder = train(config(TAGGER, ema={"decay": 0.5}, checkpoint={"every_steps": 2}))
    assert_opens_without_gpu(*folder.path.rglob("*.ckpt"), folder.path / "probe.pt")


@pytest.mark.parametrize("strategy", ["ddp", "zero"])
def test_leaving_fit_copies_nothing_to_the_host(strategy):
    launch(on_gpus(2, config(TAGGER, callbacks=["on_gpu.Leaving"]), strategy=strategy))
    assert Path("left-0").read_text() == Path("left-1").read_text() == "cuda"


@pytest.mark.parametrize("counts", [(1, 1), (0, 1), (1, 0), (1, 2)], ids=str)
def test_attributes_follow_the_process_to_its_device(counts):
    chosen = config(LOGGING, model="on_gpu.Remembering", stages=[{"name": "a", "epochs": 2}], **IN_EVAL)
    chosen = config(chosen, loader={"batch_size": 100, "micro_batch_size": 50})
    before, after = (on_gpus(count, chosen) for count in counts)
    stop_at(before, 3)
    folder = launch(after)
    assert_close_to_cpu(chosen, folder)
    model = stagewise.load(folder.path)
    assert model.where == torch.device("cpu")
    assert model.kept["scale"].item() == pytest.approx(1.21)
    assert model(on_gpu.Sentences().tokens).is_cpu


def test_a_constructor_draws_the_same_on_the_gpu_in_every_job():
    folder = launch(config(TAGGER, model="on_gpu.Drawing", validation={"every_steps": 4}))
    program = "import stagewise, on_gpu; print(stagewise.load('results/toy/a').projection.sum().item())"
    found = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=os.environ)
    torch.cuda.manual_seed(0)
    assert float(found.stdout) == pytest.approx(torch.randn(11, 11, device="cuda").sum().item(), rel=1e-5), found.stderr
    run_all(config(TAGGER, model="on_gpu.Drawing", validation={"every_steps": 4}))
    loss = json.loads((FOLDER / "validation.json").read_text())["metrics"]["loss"]
    assert loss == pytest.approx(rows(folder.path)[-1]["val_loss"])


def test_a_snapshots_buffer_is_pinned_and_shared_with_forks_and_no_larger_than_its_tensor():
    tensor = torch.randn(5, 16, 64, 64, device="cuda").to(memory_format=torch.channels_last)
    buffer = devices.host_buffer(tensor).copy_(tensor)
    assert buffer.is_pinned()
    assert torch.equal(buffer, tensor.cpu())
    assert (buffer.untyped_storage().nbytes(), buffer.stride()) == (tensor.nbytes, tensor.stride())
    child = multiprocessing.get_context("fork").Process(target=buffer.numpy().fill, args=[7])
    child.start()
    child.join()
    assert buffer.unique().tolist() == [7]
