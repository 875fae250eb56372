"""A job gets a secret's value, and nothing else does."""

import base64
import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import safetensors.torch

import toys
from harness import OWN, STORE, command, config, plan, result, run_all, train_through, uninterrupted, write
from running import CHECKOUT, make_project, snakemake
from stagewise import StagewiseError, secret_values
from stagewise.config.instantiate import build
from stagewise.workflow.planning import read_plan

TOKEN, SIGNATURE = "hf_aVeryPrivateToken", "f00dfacec0ffee123456"
GUARDED = config(data={"_target_": "chores.GuardedPoints", "token": "${oc.env:MY_TOKEN}"})


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)


def files_with(*secrets):
    files = [path for path in Path().rglob("*") if path.is_file() and path != Path("config/config.yaml")]
    return [str(path) for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]


def signed_source(hub):
    hub.pages["/net.safetensors"] = safetensors.torch.save(toys.Net().state_dict())
    return f"{hub.url}/net.safetensors?versionId=7&X-Amz-Date=20300101&X-Amz-Signature={SIGNATURE}"


@pytest.mark.parametrize("written", ["${oc.env:MY_TOKEN}", "${secret:MY_TOKEN}", "${vars.token}"])
def test_the_code_gets_the_value_and_no_file_does(written):
    model = {**OWN["model"], "cfg": {"lr": 0.01, "auth": f"Bearer {written}"}}
    data = {**GUARDED["data"], "token": written}
    run_all(
        config(
            OWN,
            model=model,
            data=data,
            vars={"token": "${secret:MY_TOKEN}"},
            loggers=["lightning.pytorch.loggers.CSVLogger"],
        )
    )
    assert "${secret:MY_TOKEN}" in next(Path("results").rglob("hparams.yaml")).read_text()
    command("continue", "results/toy/a", "--steps", 1)
    assert "${secret:MY_TOKEN}" in Path("config/continue.yaml").read_text()
    assert files_with(TOKEN) == []


def test_a_signed_url_is_fetched_whole_and_is_stored_without_its_signature(hub):
    source = signed_source(hub)
    run_all(config(init=source))
    assert hub.url + hub.requests[-1][0] == source
    command("convert", source, "copy.safetensors")
    assert files_with(SIGNATURE) == []
    assert run_all(config(init=source.replace(SIGNATURE, "another").replace("2030", "2031"))) == []
    assert "train_a" in run_all(config(init=source.replace("versionId=7", "versionId=8")))


def test_a_password_in_a_url_is_sent_and_not_stored(hub):
    run_all(config(init=signed_source(hub).partition("?")[0].replace("//", "//me:open-sesame@")))
    assert hub.requests[-1][1] == f"Basic {base64.b64encode(b'me:open-sesame').decode()}"
    assert files_with("open-sesame") == []


def test_a_rotated_secret_runs_nothing_and_a_stage_resumes_across_it(monkeypatch):
    expected = uninterrupted(GUARDED)
    Path("trouble").write_text("on_train_batch_start 6 SIGTERM")
    run_all(config(GUARDED, stages=[{"name": "a", "steps": 3}]))
    monkeypatch.setenv("MY_TOKEN", "hf_anotherPrivateToken")
    assert result(train_through(GUARDED, "on_train_batch_start 6 SIGTERM").path) == expected
    run_all(GUARDED)
    monkeypatch.delenv("MY_TOKEN")
    assert run_all(GUARDED) == []


def test_a_secret_that_is_not_set_is_named_when_it_is_needed(monkeypatch):
    monkeypatch.delenv("MY_TOKEN")
    with pytest.raises(StagewiseError, match="MY_TOKEN, which is not set"):
        run_all(GUARDED)


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [("AWS_SECRET_ACCESS_KEY", True), ("db_password", True), ("TOKENIZER", False), ("MONKEY", False)],
)
def test_a_word_of_the_name_makes_a_variable_secret(name, is_secret, monkeypatch):
    monkeypatch.setenv(name, "value")
    (stage,) = plan(config(model={"_target_": "builtins.dict", "x": f"${{oc.env:{name}}}"})).stages
    assert (stage.settings.model["x"] != "value") == is_secret
    assert build(stage.settings.model) == {"x": "value"}


def test_a_hydra_config_keeps_its_secrets_too():
    write("data: {_target_: chores.GuardedPoints, token: '${oc.env:MY_TOKEN}'}", "configs/train.yaml")
    run_all(config(compose={"folder": "configs", "name": "train"}, data="${composed.data}"))
    assert files_with(TOKEN) == []


def test_an_error_does_not_show_a_secret():
    plan(GUARDED)
    assert secret_values.hide(f"401 for {TOKEN} at https://me:pw@host/a?sig=abc&x=1") == (
        "401 for ${secret:MY_TOKEN} at https://me@host/a?x=1"
    )


def test_a_short_secret_is_hidden_where_it_is_a_word(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "pass")
    plan(GUARDED)
    assert secret_values.hide("Bearer pass, 3 passes") == "Bearer ${secret:MY_TOKEN}, 3 passes"


def test_results_that_format_1_stored_under_a_secrets_value_are_found(monkeypatch, project):
    """The archive's stages and task got `${oc.env:MY_TOKEN}`. Its second stage was stopped, and has a plateau."""
    with tarfile.open(CHECKOUT / "tests/stored/format-1-secrets.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall()
    monkeypatch.syspath_prepend(project)
    monkeypatch.setenv("MY_TOKEN", "hf_rotatedSinceThen")
    settings = Path("config/config.yaml").read_text()
    try:
        assert "hf_" not in command("status")
        assert run_all(settings) == ["train_second", "convert_second", "validate_second", "test_second"]
        assert STORE.folder(read_plan(STORE).stages[1].fingerprint).record().attempts == 2
        expected = json.loads(Path("expected.json").read_text())
        assert json.loads(Path("results/stored/second/test.json").read_text())["metrics"] == pytest.approx(expected)
        shutil.rmtree(STORE.folder(read_plan(STORE).stages[1].fingerprint).path)
        assert run_all(settings)[0] == "train_second"
        assert json.loads(Path("results/stored/second/test.json").read_text())["metrics"] == pytest.approx(expected)
        assert b"hf_" not in Path("results/stored/second/checkpoint.ckpt").read_bytes()
        assert run_all(settings) == []
    finally:
        sys.modules.pop("project", None)


@pytest.mark.slow
def test_a_real_run_leaves_no_secret_anywhere_also_if_the_code_prints_it(hub, monkeypatch):
    monkeypatch.setitem(sys.modules["running"].ENVIRONMENT, "MY_TOKEN", TOKEN)
    tasks = {"t": {"shell": "echo token ${oc.env:MY_TOKEN}; printf %s ${oc.env:MY_TOKEN} | wc -c > ${out}/length"}}
    data = {**GUARDED["data"], "is_chatty": True}
    make_project(config(data=data, init=signed_source(hub), tasks=tasks, loggers=["tensorboard"]))
    assert "signing in with ${secret:MY_TOKEN}" in snakemake().output
    assert int(Path("results/toy/t/length").read_text()) == len(TOKEN)
    assert files_with(TOKEN, SIGNATURE) == []
