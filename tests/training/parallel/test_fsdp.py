"""Models that are divided among processes: what each one holds, what is refused, and their checkpoints."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import forks
import stagewise
import towers
from harness import (
    OWN,
    bits,
    command,
    config,
    elsewhere,
    evaluate,
    load,
    result,
    run_all,
    train,
    train_on,
    uninterrupted,
    write,
)
from running import make_project, snakemake
from stagewise import StagewiseError
from stagewise.checkpoints import retention
from stagewise.training.parallel.fsdp.strategy import _EXACT_OPTIMIZERS
from stagewise.training.parallel.fsdp.wrap_policy import entries_of_lists, self_contained
from tower_setups import TOWERS, assert_same, stack, tower

SHARDED = {"resources": {"processes": 2}, "trainer": {"strategy": "fsdp"}}


def test_the_blocks_are_the_entries_of_the_outermost_lists_that_tie_nothing():
    def block():
        return nn.ModuleDict({"experts": nn.ModuleList([nn.Linear(2, 2)])})

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

    model = nn.Sequential(nn.Embedding(2, 2), nn.Sequential(Layer(), Layer()), nn.ReLU(), block(), nn.Linear(2, 2))
    model[4].weight = model[0].weight
    assert list(self_contained(model, dict(entries_of_lists(model)))) == ["1.0", "1.1", "3.experts.0"]


@pytest.mark.parametrize("kind", _EXACT_OPTIMIZERS)
def test_an_optimizer_that_is_said_to_be_exact_on_shares_is(kind):
    def stepped(start, gradients):
        weight = nn.Parameter(start.clone())
        optimizer = kind([weight], lr=0.01, weight_decay=0.1)
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
        return weight.detach()

    start, *gradients = torch.randn(9, 1001, generator=torch.Generator().manual_seed(0))
    shares = [stepped(start[at : at + 7], [one[at : at + 7] for one in gradients]) for at in range(0, 1001, 7)]
    assert torch.equal(torch.cat(shares), stepped(start, gradients))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (stack("drops layers"), "all processes must run the same blocks in the same order, but one runs layers."),
        (stack("reads a block"), "a block's weights are whole only while that block is called"),
        (stack("keeps a weight"), "still uses one that it has kept in a list"),
        (stack("lazy"), "head.weight, model.head.bias has no shape until the first step"),
        (stack(optimizer={"_target_": "torch.optim.Adafactor"}), "Adafactor's row_var"),
        (stack(callbacks=["lightning.pytorch.callbacks.ModelCheckpoint"]), "ModelCheckpoint needs the whole model"),
        (stack(trainer={"shard": "layers"}), 'but layers is never called. For its entries, write "layers.*"'),
    ],
    ids=["dropped layers", "outside its block", "kept", "lazy", "Adafactor", "callback", "list"],
)
def test_what_cannot_be_sharded_is_refused(chosen, message):
    assert message in train_on(2, chosen, strategy="fsdp").record().error


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero"])
def test_a_rank_that_is_killed_in_a_save_loses_nothing(strategy):
    chosen = stack(callbacks=["towers.DiesWhileSaving"], stages=[{"name": "a", "steps": 5}])
    Path("dies").touch()
    folder = train_on(3, chosen, strategy=strategy)
    assert (folder.record().state, Path("dies").exists()) == ("failed", False)
    assert list(folder.checkpoints.glob(".step-00000003*"))
    assert retention.newest(folder.checkpoints) == folder.checkpoint_at(2)
    assert folder.checkpoint_at(2).is_dir()
    assert_same(result(train_on(2, chosen, strategy=strategy).path), uninterrupted(chosen))
    assert "Resuming at step 2" in forks.LOG.read_text()
    assert sorted(path.name for path in folder.checkpoints.iterdir()) == ["step-00000004.ckpt", "step-00000005.ckpt"]


@pytest.mark.slow
def test_shares_are_written_while_the_users_data_code_takes_itself_for_the_only_process():
    chosen = stack(data={"_target_": "towers.Sentences", "seconds": 0.02}, validation=None)
    assert_same(result(train_on(2, chosen, strategy="fsdp").path), uninterrupted(chosen))


@pytest.mark.slow
def test_folders_of_shares_serve_wherever_a_checkpoint_does(caplog):
    chosen = tower(loader={"batch_size": 4}, checkpoint={"every_steps": 1, "keep_last": 5}, ema={"decay": 0.5})
    folder = train_on(2, chosen, strategy="fsdp")
    with elsewhere("alone"):
        alone = train(chosen)
        alone_at_2, expected = alone.checkpoint_at(2).absolute(), result(alone.path)
        expected_metrics = evaluate(chosen)
    shares = folder.checkpoint_at(2)
    assert all(path.is_dir() for path in folder.checkpoints.iterdir())
    assert zipfile.ZipFile(folder.checkpoint).testzip() is None
    weights = load(folder.path)["state_dict"]
    assert weights["model.head.weight"].data_ptr() == weights["model.embedding.weight"].data_ptr()
    assert evaluate(config(chosen, **SHARDED)) == expected_metrics
    branch = {"name": "b", "parent": "a@3", "steps": 2}
    assert (
        result(train(config(chosen, stages=[*chosen["stages"], branch])).path)["state_dict"] == expected["state_dict"]
    )
    assert "trained the same steps up to 3" in caplog.text

    assert json.loads(command("inspect", shares, "--json"))["step"] == 2
    assert "0 different, 0 only in A, 0 only in B" in command("diff", shares, alone_at_2)
    command("convert", shares, "two.safetensors")
    at_2 = torch.load(alone_at_2, weights_only=True)
    assert bits(load_file("two.safetensors")) == bits(dict(at_2["ema_state_dict"]))
    dcp_to_torch_save(shares, "by-pytorch.pt")
    by_pytorch = torch.load("by-pytorch.pt", weights_only=True)["state_dict"]
    assert torch.equal(by_pytorch["model.blocks.1.up.weight"], at_2["state_dict"]["model.blocks.1.up.weight"])

    shutil.copytree(shares, "copied")
    command("continue", "copied", "--steps", 3, "--output", "continued.yaml")
    assert result(train(Path("continued.yaml").read_text()).path)["state_dict"] == expected["state_dict"]

    folder.checkpoint.unlink()  # as Snakemake does
    write(chosen)
    command("clean", "--delete")
    assert [path.name for path in folder.checkpoints.iterdir()] == ["step-00000005.ckpt"]
    assert_same(result(train(chosen).path), expected)
    assert folder.record().attempts == 1


@pytest.mark.slow
def test_a_folder_that_is_not_whole_is_passed_over(caplog):
    chosen = stack(checkpoint={"every_steps": 1, "keep_last": 9}, stages=[{"name": "a", "steps": 5}])
    Path("trouble").write_text("on_train_end 5 bug")
    folder = train_on(2, chosen, strategy="fsdp")
    (folder.checkpoint_at(5) / "checksums").unlink()
    (folder.checkpoint_at(4) / "__1_0.distcp").unlink()
    with (folder.checkpoint_at(3) / "__0_0.distcp").open("r+b") as file:
        file.seek(900)
        file.write(b"flipped")
    with pytest.raises(StagewiseError, match="lacks its checksums"):
        stagewise.read_weights(folder.checkpoint_at(5))
    found = result(train(chosen).path)
    for reason in ("lacks its checksums", "lacks __1_0.distcp", "__0_0.distcp does not match", "Resuming at step 2"):
        assert reason in caplog.text
    assert_same(found, uninterrupted(chosen))


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("fsdp", "fsdp"), ("fsdp", "ddp"), ("ddp", "fsdp")])
def test_a_step_is_saved_again_over_a_checkpoint_of_either_form(before, after):
    chosen = stack(stages=[{"name": "a", "steps": 1}])
    Path("trouble").write_text("on_train_end 1 bug")
    assert train_on(2, chosen, strategy=before).record().state == "failed"
    folder = train_on(2, chosen, strategy=after)
    assert [(path.name, path.is_dir()) for path in folder.checkpoints.iterdir()] == [
        ("step-00000001.ckpt", after == "fsdp")
    ]
    assert_same(result(folder.path), uninterrupted(chosen))


@pytest.mark.slow
def test_weights_that_are_not_finite_in_one_share_stop_the_stage():
    chosen = stack(optimizer={"_target_": "torch.optim.SGD", "lr": 3e38, "weight_decay": 9}, validation=None)
    folder = train_on(2, config(chosen, stages=[{"name": "a", "steps": 1}]), strategy="fsdp")
    assert "After step 1, weights are not finite" in folder.record().error
    assert retention.trailers(folder.checkpoints) == {}


@pytest.mark.parametrize("habit", ["spectral norm", "counts", "draws"])
def test_recomputing_changes_no_bit_whatever_a_forward_pass_changes(habit):
    chosen = tower(model=None, stages=[{"name": "a", "steps": 2}])
    chosen["model"] = {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "towers.Stack", "habit": habit}]}
    folder = train(config(chosen, trainer={"recompute": "0"}))
    assert_same(result(folder.path), uninterrupted(chosen))
    if habit == "counts":  # two steps of twelve micro-batches; what validation adds is put back
        assert load(folder.path)["stagewise"]["processes"][0]["attributes"]["model.0"]["calls"]["value"] == 24


def test_recomputing_keeps_fewer_activations():
    def saved_values(**trainer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.numel()) or one, lambda one: one):
            train(tower(trainer=trainer, version=str(trainer), validation=None, stages=[{"name": "a", "steps": 1}]))
        return sum(sizes)

    assert saved_values(recompute="blocks.*") < 0.5 * saved_values()


def test_a_pattern_that_names_no_module_is_refused():
    with pytest.raises(StagewiseError, match='"block" under trainer.recompute, which matches no module.*"blocks"'):
        train(tower(trainer={"recompute": "block"}))


def wide(width, layers, **sections):
    model = {"_target_": "towers.Wide", "width": width, "layers": layers}
    data = {"_target_": "towers.Sentences", "masked": False}
    return config(
        config(model=model, data=data, callbacks=None, loader={"batch_size": 4, "micro_batch_size": 1}), **sections
    )


def added_memory(processes):
    """The most that a rank of the last attempt has added to what its imports took."""
    peaks = [Path(f"memory-{rank}").read_text().split() for rank in range(processes)]
    return max(int(after) - int(before) for before, after in peaks)


@pytest.mark.slow
def test_each_of_four_processes_adds_at_most_two_fifths_of_what_one_does():
    """Through `init`, steps, clipping, validation, the result and the hand-off. The benchmark has thrice the size."""
    save_file(towers.Wide(1024, 48).state_dict(), "base.safetensors")
    stages = [{"name": "a", "steps": 2, "init": "base.safetensors"}, {"name": "b", "steps": 0}]
    chosen = wide(1024, 48, trainer={"gradient_clip_val": 1}, validation={"every_steps": 2, "batch_size": 13})
    with elsewhere("alone"):
        Path("base.safetensors").symlink_to("../base.safetensors")
        expected = train_on(1, config(chosen, stages=stages[:1])).record().weights
        alone = added_memory(1)
    shutil.rmtree("alone")
    assert train_on(4, config(chosen, stages=stages[:1]), strategy="fsdp").record().weights == expected
    first = added_memory(4)
    assert train_on(4, config(chosen, stages=stages), strategy="fsdp").record().state == "done"
    shutil.rmtree("results")
    assert max(first, added_memory(4)) <= 0.4 * alone


@pytest.mark.slow
def test_a_model_that_is_built_on_disk_is_never_in_memory_and_has_the_same_bits():
    chosen = wide(512, 128, optimizer={"_target_": "torch.optim.SGD"}, stages=[{"name": "a", "steps": 1}])
    weights = train_on(2, chosen, strategy="fsdp", build_on_disk=True).record().weights
    added_by_building = int(Path("built-0").read_text()) - int(Path("memory-0").read_text().split()[0])
    assert added_by_building < 0.25 * 128 * 4 * 512**2
    with elsewhere("alone"):
        assert train(chosen).record().weights == weights


@pytest.mark.slow
def test_under_zero_no_rank_writes_all_weights():
    folder = train_on(3, stack(ema={"decay": 0.5}, checkpoint={"every_steps": 1, "keep_last": 9}), strategy="zero")
    outline = torch.load(folder.checkpoint_at(2) / "outline.ckpt")
    assert all(
        isinstance(outline["state_dict"][name], str) for name in outline["state_dict"] if name.endswith("weight")
    )
    assert all(isinstance(one, str) for name, one in outline["ema_state_dict"].items() if name.endswith("weight"))
    sizes = [file.stat().st_size for file in folder.checkpoint_at(2).glob("*.distcp")]
    assert len(sizes) == 3
    assert max(sizes) < 0.6 * sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "base", [TOWERS["masked, clipped and averaged"], config(OWN, loader={"micro_batch_size": 2})], ids=["shared", "own"]
)
def test_validation_and_test_run_divided_with_the_numbers_of_one_process(base):
    chosen = config(
        base,
        evaluations={"wide": {"split": "validation", "precision": "64-true"}},
        callbacks=["towers.Holding"],
    )
    files = ["validation.json", "test.json", "evaluation-wide.json"]
    with elsewhere("alone"):
        run_all(chosen)
        expected = [json.loads(Path("results/toy/a", file).read_text()) for file in files]
        wholes = [file.read_text() for file in Path().glob("held-*")]
    make_project(config(chosen, **SHARDED))
    snakemake()
    assert [json.loads(Path("results/toy/a", file).read_text()) for file in files] == expected
    held = [int(file.read_text()) for file in Path().glob("held-*")]
    assert len(held) == 2 * len(wholes)
    assert max(held) < 0.7 * int(wholes[0])
    assert "Nothing to be done" in snakemake().output


@pytest.mark.slow
def test_an_evaluation_that_reads_the_weights_gets_all_of_them():
    make_project(config(stack(callbacks=["towers.CountingWeights"], validation=None), **SHARDED))
    assert "Error" not in snakemake("validate_a").output
    expected = sum(int(weight.count_nonzero()) for weight in stagewise.load("results/toy/a").parameters())
    assert json.loads(Path("results/toy/a/validation.json").read_text())["metrics"]["nonzero"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_file_that_an_evaluation_writes_has_each_batch_once(mode):
    callback = {"_target_": "towers.WritingBatches", "mode": mode}
    make_project(config(stack(callbacks=[callback], validation=None), **SHARDED))
    assert ("in one process" in snakemake("validate_a").output) == (mode == "a")
    numbers = list(map(int, Path("batches").read_text().split()))
    assert numbers == list(range(max(2, len(numbers))))


@pytest.mark.slow
def test_a_number_from_one_ranks_shards_stops_training():
    error = (
        train_on(2, stack(callbacks=["towers.CountingWeights"], validation={"every_steps": 1}), strategy="fsdp")
        .record()
        .error
    )
    assert "Call .full_tensor()" in error
