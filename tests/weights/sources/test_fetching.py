import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch

import toys
from harness import STORE, bits, config, evaluate, plan, run_job, train
from stagewise import StagewiseError, convert, read_weights

OLD, NEW = dict(toys.Net().state_dict()), dict(toys.Net().state_dict())
ONLY_LOAD = [{"name": "a", "steps": 0}]


def files(state, name="model.safetensors"):
    return {name: safetensors.torch.save(state), "README.md": b"text"}


def loaded(source, **sections):
    return bits(read_weights(train(config(init=source, stages=ONLY_LOAD, **sections)).checkpoint))


@pytest.mark.parametrize("source", ["hf://org/net", "hf://org/net/model.safetensors", "org/net/model.safetensors"])
def test_the_commit_is_recorded_and_stays_pinned(hub, source):
    commit = hub.commit("org/net", files(OLD))
    assert loaded(source) == bits(OLD)
    assert json.loads(Path("results/toy/a/init.json").read_text())["loads"][0]["commit"] == commit
    hub.commit("org/net", files(NEW))
    shutil.rmtree(next(Path("results/_store/sources").glob("*/files")))
    shutil.rmtree("hub-cache")
    assert loaded(source, seed=1) == bits(OLD)
    assert bits(read_weights(source)) == bits(NEW)
    assert bits(read_weights(f"hf://org/net@{commit}")) == bits(OLD)


def test_shards_come_with_their_index_and_the_cache_serves_offline(hub, monkeypatch):
    safetensors.torch.save_file(OLD, "a.safetensors")
    convert("a.safetensors", "shards", shard_mb=1e-4)
    hub.commit("org/net", {f"unet/{path.name}": path.read_bytes() for path in Path("shards").iterdir()})
    assert bits(read_weights("hf://org/net/unet")) == bits(OLD)
    hub.commits.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert loaded("hf://org/net/unet") == bits(OLD)
    with pytest.raises(StagewiseError, match="not in the cache"):
        read_weights("hf://org/other/model.safetensors")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf://org/gated/a.pt", "org/gated is gated. Accept its terms"),
        ("hf://org/gated", "org/gated is gated"),
        ("org/none/a.pt", "no repository org/none.* No local file org/none/a.pt exists either"),
        ("hf://org/net@v9", 'no revision "v9"'),
        ("hf://org/net/c.pt", "has no file c.pt"),
        ("hf://org/net", "org/net.* weights.*: a.pt, b.pt"),
        ("hf://net", "not of the form"),
    ],
)
def test_a_hub_error_gets_its_cause(hub, source, cause):
    hub.commit("org/net", {**files(OLD, "a.pt"), **files(NEW, "b.pt")})
    with pytest.raises(StagewiseError, match=cause):
        read_weights(source)


def test_a_url_is_pinned_by_its_contents(hub):
    hub.pages.update({"/net.pt": safetensors.torch.save(OLD), "/login": b"<html>"})
    url = f"{hub.url}/net.pt"
    assert loaded(url) == bits(OLD)
    hub.pages["/net.pt"] = safetensors.torch.save(NEW)
    assert loaded(url, seed=1) == bits(OLD)
    shutil.rmtree(STORE.source(url).files)
    with pytest.raises(StagewiseError, match="has changed since it was pinned"):
        loaded(url, seed=2)
    assert loaded(f"{url}#2") == bits(NEW)
    with pytest.raises(StagewiseError, match="/login is an HTML page"):
        read_weights(f"{hub.url}/login")
    with pytest.raises(StagewiseError, match="404"):
        read_weights(f"{hub.url}/a/b.pt")


def test_a_published_model_is_private_and_comes_back_the_same(hub):
    chosen = config(export={"publish": "org/mine"})
    evaluate(chosen)
    run_job("publish", plan(chosen).stages[0])
    assert hub.private == {"org/mine": True}
    assert bits(read_weights("hf://org/mine")) == bits(read_weights("results/toy/a"))


@pytest.mark.parametrize(("before", "after"), [(None, 1e-4), (1e-4, None), (1e-4, 2e-4)])
def test_publishing_again_leaves_no_weights_of_the_earlier_upload(hub, before, after):
    hub.commit("org/mine", {"README.md": b"ours"})
    for seed, shard_mb in enumerate([before, after]):
        chosen = config(seed=seed, export={"publish": "org/mine", "shard_mb": shard_mb, "dtype": "float32"})
        train(chosen)
        run_job("export", stage := plan(chosen).stages[0])
        run_job("publish", stage)
    exported = {path.name for path in Path("results/toy/a/export").iterdir()}
    assert [*hub.commits["org/mine"].values()][-1].keys() == {"README.md", *exported}
    assert bits(read_weights("hf://org/mine")) == bits(read_weights("results/toy/a"))


@pytest.mark.parametrize(
    ("mishap", "cause"), [("reset", "connection failed"), ("cut chunk", "was cut off"), ("cut", "was cut off")]
)
def test_a_download_that_breaks_off_is_tried_again_and_then_blames_the_connection(hub, mishap, cause, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.pages["/net.pt"] = safetensors.torch.save(OLD)
    hub.mishaps = [mishap] * 2
    assert bits(read_weights(f"{hub.url}/net.pt")) == bits(OLD)
    hub.mishaps = [mishap] * 9
    with pytest.raises(StagewiseError, match=f"could not be fetched in 4 tries: the .*{cause}"):
        read_weights(f"{hub.url}/net.pt")
