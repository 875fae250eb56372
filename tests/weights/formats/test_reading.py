import argparse
import enum
import os
import pickle
import random
import sys
import types
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch.distributed import checkpoint as distributed_checkpoint

import gadgets
import toys
from harness import bits, command, config, train
from stagewise import StagewiseError, convert, read_weights
from stagewise.weights.sources.fetching import open_source

WEIGHTS = dict(gadgets.Tied().state_dict())
SEPARATE = {key: tensor.clone().contiguous() for key, tensor in WEIGHTS.items()}
LEGACY = {"_use_new_zipfile_serialization": False}


def assert_holds_the_weights(source, **options):
    assert bits(read_weights(source, **options)) == bits(WEIGHTS)


@pytest.mark.parametrize("options", [{}, LEGACY, {"pickle_protocol": 5}], ids=["zip", "legacy", "protocol 5"])
@pytest.mark.parametrize("envelope", [None, "state_dict", "model_state_dict", "model_state", "model", "net"])
def test_each_format_and_envelope_opens(options, envelope):
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}}
    torch.save({envelope: WEIGHTS, "epoch": 3, "optimizer": optimizer} if envelope else WEIGHTS, "a.bin", **options)
    assert_holds_the_weights("a.bin")


def test_the_format_is_told_by_content():
    safetensors.torch.save_file(SEPARATE, "a.pt")
    torch.save(WEIGHTS, "b.safetensors")
    with zipfile.ZipFile("b.safetensors") as old, zipfile.ZipFile("c.ckpt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in old.namelist():
            packed.writestr(name, old.read(name))
    for name in ("a.pt", "b.safetensors", "c.ckpt"):
        assert_holds_the_weights(name)


def test_a_module_that_was_saved_whole_gives_its_state_dict():
    torch.save(model := toys.Net(), "a.pt")
    assert bits(read_weights("a.pt")) == bits(dict(model.state_dict()))


def test_shards_open_through_their_index_and_a_missing_one_is_named():
    torch.save(WEIGHTS, "a.pt")
    convert("a.pt", "shards", shard_mb=1e-4)
    assert_holds_the_weights("shards")
    min(Path("shards").glob("*.safetensors")).unlink()
    with pytest.raises(StagewiseError, match=r"lacks 1 of its \d shards: model-00001"):
        read_weights("shards")
    Path("shards/model.safetensors.index.json").unlink()
    with pytest.raises(StagewiseError, match="holds shards, but not their index"):
        read_weights("shards")


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_opens():
    distributed_checkpoint.save({"model": SEPARATE, "step": 7}, checkpoint_id="folder", no_dist=True)
    assert_holds_the_weights("folder")
    assert open_source("folder").step == 7


def _save_share(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    spread = torch.distributed.tensor.distribute_tensor(
        torch.arange(15.0).view(3, 5), mesh, [torch.distributed.tensor.Shard(1)]
    )
    distributed_checkpoint.save({"weight": spread}, checkpoint_id=f"{folder}/folder")


@pytest.mark.slow
def test_a_distributed_checkpoints_parts_are_joined(project):
    torch.multiprocessing.start_processes(_save_share, (project,), 2, start_method="fork")
    assert read_weights("folder")["weight"].tolist() == torch.arange(15.0).view(3, 5).tolist()


def test_a_folder_gives_its_highest_readable_step(caplog):
    folder = train(config(checkpoint={"every_steps": 4, "keep_last": 3})).checkpoints
    data = bytearray((folder / "step-00000012.ckpt").read_bytes())
    data[data.index(b"archive/data/0") + 100] ^= 1
    (folder / "step-00000012.ckpt").write_bytes(data)
    (folder / "step-00000099.ckpt").write_bytes(data[:500])
    (folder / "step-00000008.ckpt").rename(folder / "a.ckpt")
    with pytest.raises(StagewiseError, match="step-00000012.ckpt is damaged.* the older .*a.ckpt instead, name that"):
        open_source(folder)
    (folder / "step-00000012.ckpt").unlink()
    assert open_source(folder).path.name == "a.ckpt"
    assert "step-00000099.ckpt is cut off" in caplog.text


def test_several_envelopes_are_listed_and_one_can_be_named():
    torch.save({"model": {"w": torch.ones(1)}, "state_dict": {"w": torch.ones(1)}, "ema": {"shadow": WEIGHTS}}, "a.pt")
    with pytest.raises(StagewiseError, match="several sets of weights: model, state_dict"):
        read_weights("a.pt")
    assert_holds_the_weights("a.pt", key="ema.shadow")
    with pytest.raises(StagewiseError, match='no tensors under "emma". Did you mean "ema"'):
        read_weights("a.pt", key="emma")


def test_wrappers_go_as_whole_parts_and_other_entries_are_skipped():
    names = ["module._orig_mod.a.module.w", "submodule.w", "b.module_list.w"]
    torch.save({**dict.fromkeys(names, torch.ones(1)), "note": "text"}, "a.pt")
    assert list(read_weights("a.pt")) == ["a.w", "submodule.w", "b.module_list.w"]


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_foreign_objects_open_and_no_code_runs(options, monkeypatch):
    module = types.ModuleType("uninstalled")
    module.Thing = type("Thing", (), {"__module__": "uninstalled"})
    module.Box = type("Box", (OrderedDict,), {"__module__": "uninstalled"})
    module.Kind = enum.Enum("Kind", "A", module="uninstalled")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "uninstalled", module)
        extras = {
            "args": argparse.Namespace(lr=0.1, out=Path("/a/b")),
            "cfg": OmegaConf.create({"a": {"b": [1, "x"]}}),
            "best": np.float64(0.5),
            "others": [np.arange(3), module.Thing(), module.Kind.A, defaultdict(list, a=[1]), Runs(), {1, 2}],
        }
        torch.save({"model": module.Box(WEIGHTS), **extras}, "a.pt", **options)
    assert_holds_the_weights("a.pt")
    content = open_source("a.pt").content
    assert [content[key] for key in ("args", "cfg", "best")] == [
        {"lr": 0.1, "out": "/a/b"},
        {"a": {"b": [1, "x"]}},
        0.5,
    ]
    assert "{lr: 0.1, out: /a/b}" in command("inspect", "a.pt")
    assert not Path("ran").exists()
    assert "uninstalled" not in sys.modules


def saved(save):
    save("whole")
    return Path("whole").read_bytes()


SAVERS = {
    "zip": lambda path: torch.save({"model": WEIGHTS, "args": argparse.Namespace(a=1), "x": Runs()}, path),
    "legacy": lambda path: torch.save({"model": WEIGHTS, "n": np.float32(1), "x": Runs()}, path, **LEGACY),
    "safetensors": lambda path: safetensors.torch.save_file(SEPARATE, path),
}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (pickle.dumps(Runs()), "torch.save nor safetensors"),
        *((name, "is cut off") for name in SAVERS),
    ],
    ids=str,
)
def test_a_bad_file_gets_its_cause(data, cause):
    Path("a.ckpt").write_bytes(saved(SAVERS[data])[:-20] if data in SAVERS else data)
    assert cause in command("inspect", "a.ckpt", ok=False)


def in_archive(pickled):
    with zipfile.ZipFile("whole") as old, zipfile.ZipFile("a.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith("data.pkl") else old.read(name))


@pytest.mark.parametrize("name", SAVERS)
def test_a_mutated_file_opens_or_is_refused_and_runs_nothing(name):
    data, chance, refused = saved(SAVERS[name]), random.Random(0), 0
    if name == "zip":  # within the archive, whose checksum would otherwise catch it
        data = zipfile.ZipFile("whole").read("whole/data.pkl")
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 400))):
        mutated = bytearray(data)
        for _ in range(chance.choice([1, 1, 2, 8])):
            at, source = chance.randrange(len(mutated)), chance.randrange(len(data))
            mutated[at : at + chance.choice([0, 1, 1, 4])] = chance.choice(
                [chance.randbytes(1), data[source : source + 6]]
            )
        in_archive(mutated) if name == "zip" else Path("a.pt").write_bytes(mutated)
        try:
            read_weights("a.pt")
        except StagewiseError:
            refused += 1
    assert refused > 100
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "pickled",
    [
        b"})" + b"\x85" * 200_000 + b"K\x01s.",
        b"})" + b"2\x86" * 80 + b"K\x01s.",
        b"]" + b"q\x000](h\x00h\x00e" * 80 + b".",
        b"\x96" + (2**50).to_bytes(8, "little"),
    ],
    ids=["deep key", "self-sharing key", "self-sharing list", "huge allocation"],
)
def test_a_pickle_that_would_exhaust_the_machine_is_refused(pickled):
    saved(SAVERS["zip"])
    in_archive(pickled)
    with pytest.raises(StagewiseError, match="damaged|cut off"):
        read_weights("a.pt")


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_opens_in_its_safetensors_forms():
    form = distributed_checkpoint.filesystem.SerializationFormat.SAFETENSORS
    writer = distributed_checkpoint.FileSystemWriter("indexed", serialization_format=form)
    distributed_checkpoint.save({"model": SEPARATE, "step": 7}, storage_writer=writer, no_dist=True)
    assert_holds_the_weights("indexed")
    assert open_source("indexed").step == 7
    writer = distributed_checkpoint.HuggingFaceStorageWriter("shares", save_distributed=True)
    distributed_checkpoint.save(SEPARATE, storage_writer=writer, no_dist=True)
    assert_holds_the_weights("shares")


def test_a_tensor_of_a_rare_type_does_not_make_its_file_unreadable():
    powers = torch.tensor([0.5, 4]).to(torch.float8_e8m0fnu)
    nibbles = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"powers": powers, "nibbles": nibbles, "bias": torch.ones(1)}, "a.safetensors")
    found = {name: tensor.float().tolist() for name, tensor in read_weights("a.safetensors").items()}
    assert found == {"powers": [0.5, 4], "bias": [1]}


def save_as_deepspeed(name, weights):
    """The layout that Lightning's DeepSpeed strategy writes."""
    Path("last.ckpt/checkpoint").mkdir(parents=True)
    Path("last.ckpt/latest").write_text("checkpoint")
    Path("last.ckpt/zero_to_fp32.py").touch()
    shapes = [{key: tensor.shape for key, tensor in WEIGHTS.items()}]
    frozen = {"embed.weight": torch.ones(2)}
    content = {"module": weights, "param_shapes": shapes, "frozen_param_fragments": frozen, "global_steps": 9}
    torch.save(content, f"last.ckpt/checkpoint/{name}")
    torch.save({"optimizer_state_dict": {}}, "last.ckpt/checkpoint/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    return f"last.ckpt/checkpoint/{name}"


def test_deepspeeds_folder_of_zero_2_opens():
    for source in (save_as_deepspeed("mp_rank_00_model_states.pt", WEIGHTS), "last.ckpt", "last.ckpt/checkpoint", "."):
        assert_holds_the_weights(source)
    assert open_source("last.ckpt").step == 9


def test_deepspeeds_placeholders_of_zero_3_are_refused():
    weights = {**WEIGHTS, "embed.weight": torch.empty(0), "head.weight": torch.empty(0)}
    for source in (save_as_deepspeed("zero_pp_rank_0_mp_rank_00_model_states.pt", weights), "last.ckpt"):
        with pytest.raises(StagewiseError, match="no values for embed.weight.*ZeRO-3.*zero_to_fp32.py"):
            convert(source, "model.safetensors")
