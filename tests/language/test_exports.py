import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import stagewise
import tuning
from harness import STORE, plan, run_all, run_job, train
from language_harness import LORA, assert_same_answers, folders, language, logits, opened
from stagewise.errors import ConfigError, StagewiseError
from stagewise.jobs.check import check_plan
from stagewise.jobs.graph import jobs_of
from stagewise.weights.side_files import restore_side_files
from stagewise.workflow.planning import align_results

pytestmark = pytest.mark.slow


def from_hub(loader, name="org/tiny"):
    return {"_target_": f"transformers.{loader}.from_pretrained", "pretrained_model_name_or_path": name}


def files_of(model):
    model.save_pretrained("upload")
    tuning.tokenizer().save_pretrained("upload")
    return {**{file.name: file.read_bytes() for file in Path("upload").iterdir()}, "tf_model.h5": b"unread"}


def completion(folder):
    generate = transformers.pipeline("text-generation", str(folder))
    return generate("a b c", do_sample=False, max_new_tokens=4)[0]["generated_text"]


def test_a_pipeline_runs_on_the_export_and_another_tokenizer_only_converts_again():
    tuning.tokenizer().save_pretrained("lower")
    tuning.tokenizer([word if "<" in word else word.upper() for word in tuning.WORDS]).save_pretrained("upper")
    (folder,) = folders(language(export={"tokenizer": "lower"}))
    tokens = stagewise.load(folder.path).generate(torch.tensor([[2, 3, 4]]), do_sample=False, max_new_tokens=4)
    assert completion(folder.hugging_face) == "a b c" + tuning.tokenizer().decode(tokens[0, 3:])
    for _ in range(2):  # the second time, after a loss
        align_results(STORE, plan(language(export={"tokenizer": "upper"})))
        assert run_all(language(export={"tokenizer": "upper"})) == ["convert_a"]
        assert "A" in transformers.AutoTokenizer.from_pretrained(folder.hugging_face).get_vocab()
        align_results(STORE, plan(language(export={"tokenizer": "upper"})))
        assert folder.model.exists()
        (folder.hugging_face / "tokenizer.json").unlink()


def test_a_submodule_opens_from_both_folders():
    tuning.tokenizer().save_pretrained("words")
    export = {"submodule": "body", "tokenizer": "words", "dtype": "float64", "shard_mb": 0.003}
    settings = language(model="tuning.Scorer", optimizer=None, export=export)
    settings["data"]["splits"]["validation"] = None
    (folder,) = folders(settings)
    assert len(list((folder.path / "export").glob("*.safetensors"))) > 1
    for made in (folder.hugging_face, folder.path / "export"):
        assert_same_answers(opened(made).float(), stagewise.load(folder.path).body)
        assert completion(made).startswith("a b c")


def test_a_hub_model_and_its_tokenizer_are_pinned_and_then_need_no_network(hub, monkeypatch):
    commit = hub.commit("org/tiny", files_of(tuning.llama()))
    collate = {"_target_": "transformers.DataCollatorForSeq2Seq", "tokenizer": from_hub("AutoTokenizer")}
    settings = language(model=from_hub("AutoModelForCausalLM"), loader={"collate": collate}, adapter=LORA)
    settings["tasks"] = {
        "words": {"run": {"_target_": "tuning.save_vocabulary", "tokenizer": from_hub("AutoTokenizer")}}
    }
    settings["stages"].append({"name": "b", "steps": 1, "export": {"tokenizer": "${result:words}"}})
    fetches = [job for job in jobs_of(STORE, plan(settings)) if job.kind == "fetch"]
    assert [job.spec.is_local for job in fetches] == [True, True]
    for job in fetches:
        run_job("fetch", job.owner, job.argument)
        hub.commit("org/tiny", files_of(tuning.llama(width=12)))
    assert not list(STORE.path.rglob("*.h5"))
    hub.commits.clear()
    shutil.rmtree("hub-cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    first, second = folders(settings)
    assert stagewise.load(first.path).config.hidden_size == 8
    for folder in (first, second):
        assert completion(folder.hugging_face).startswith("a b c")
    saved = json.loads((first.adapter / "adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("org/tiny", commit)
    assert "_store" not in (first.hugging_face / "config.json").read_text()


def test_without_a_network_the_hubs_cache_is_pinned(hub, monkeypatch):
    hub.commit("org/tiny", files_of(tuning.llama()))
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("org/tiny", name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    folder = train(language({"name": "a", "steps": 0}, model=from_hub("AutoModelForCausalLM")))
    assert torch.equal(logits(stagewise.load(folder.path)), logits(tuning.llama()))


def test_a_tokenizer_of_the_hub_is_fetched_and_published(hub):
    hub.commit("org/tiny", files_of(tuning.llama()))
    settings = language(export={"tokenizer": "org/tiny", "publish": "org/mine"})
    assert run_all(settings)[:2] == ["fetch_a", "train_a"]
    assert not list(STORE.path.glob("sources/*/files/*.safetensors"))
    run_job("publish", plan(settings).stages[0])
    assert completion("org/mine").startswith("a b c")


def test_a_folder_that_would_open_with_other_weights_is_not_written(caplog):
    (folder,) = folders(language(model="tuning.with_more_layers"))
    assert "The stage gets no huggingface/" in caplog.text
    assert folder.model.exists()
    assert not folder.hugging_face.exists()
    align_results(STORE, plan(language(model="tuning.with_more_layers")))
    assert folder.model.exists()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": "tuning.with_more_layers"}, "from_pretrained.* weights.*lm_head.weight.* config"),
        ({"model": "tuning.Scorer", "optimizer": None}, "export.submodule.*: body"),
        ({"export": {"tokenizer": "many"}}, "is many, which has 18 tokens, while the model knows 16"),
    ],
)
def test_an_export_that_was_asked_for_and_cannot_be_right_fails(sections, message):
    tuning.tokenizer().save_pretrained("words")
    tuning.tokenizer([*tuning.WORDS, "y", "z"]).save_pretrained("many")
    with pytest.raises(StagewiseError, match=message):
        run_all(language(**{"export": {"tokenizer": "words"}, **sections}))


@pytest.mark.parametrize("model", ["with_hook", "gpt2_with_other_head", "AroundHook"])
def test_a_folder_that_answers_otherwise_is_left_out_and_fails_if_it_is_to_be_published(model, caplog):
    export = {"submodule": "body"} if model == "AroundHook" else {"dtype": "float64"}
    (folder,) = folders(language({"name": "a", "steps": 1}, model=f"tuning.{model}", export=export))
    assert "The stage gets no huggingface/" in caplog.text
    assert not folder.hugging_face.exists()
    assert [file.name for file in (folder.path / "export").iterdir()] == ["model.safetensors"]
    published = language({"name": "a", "steps": 1}, model=f"tuning.{model}", export={**export, "publish": "org/mine"})
    align_results(STORE, plan(published))
    with pytest.raises(StagewiseError, match="huggingface/ cannot be written. from_pretrained"):
        run_all(published)
    assert not folder.model.exists()


@pytest.mark.parametrize(
    "sections",
    [
        {"model": "tuning.with_own_loss"},
        {"trainer": {"precision": "bf16-mixed"}, "export": {"dtype": "bfloat16"}},
        {"trainer": {"precision": "bf16-true"}, "export": {"dtype": "float32"}, "ema": {"decay": 0.9}},
    ],
)
def test_another_loss_a_further_head_and_rounding_raise_no_alarm(sections, caplog):
    (folder,) = folders(language({"name": "a", "steps": 2}, **sections))
    assert folder.hugging_face.exists()
    assert "gets no" not in caplog.text
    assert "Only the weights" not in caplog.text


def test_a_compiled_model_is_exported_under_its_own_keys():
    settings = language({"name": "a", "steps": 1}, model="tuning.compiled", export={"dtype": "float32"})
    (folder,) = folders(settings)
    for made in (folder.model, folder.hugging_face / "model.safetensors", folder.path / "export/model.safetensors"):
        assert set(load_file(made)) == set(tuning.llama().state_dict())
    assert_same_answers(opened(folder.hugging_face), stagewise.load(folder.path))


def test_generation_stops_at_the_named_tokenizers_end_token():
    tuning.tokenizer().save_pretrained("words")
    (folder,) = folders(language({"name": "a", "steps": 0}, export={"tokenizer": "words"}))
    expected = tuning.llama()
    transformers.trainer_utils.align_special_tokens(expected, tuning.tokenizer())
    assert opened(folder.hugging_face).generation_config.eos_token_id == expected.generation_config.eos_token_id


def test_an_adapter_that_an_earlier_release_has_not_checked_is_converted_again():
    (folder,) = folders(settings := language({"name": "a", "steps": 1}, adapter=LORA))
    stamp = json.loads(folder.conversion_stamp.read_text())
    folder.conversion_stamp.write_text(json.dumps({key: stamp[key] for key in ("export", "files")}))
    for expected in (["convert_a"], []):
        align_results(STORE, plan(settings))
        assert run_all(settings) == expected


def test_a_folder_without_a_tokenizer_is_refused_before_training():
    tuning.llama().save_pretrained("model")
    with pytest.raises(ConfigError, match="export.tokenizer is model, .*folder.*tokenizer"):
        check_plan(STORE, plan(language(export={"tokenizer": "model"})))


def test_an_unmerged_export_of_an_earlier_release_is_converted_again():
    settings = language(model="tuning.wrapped")
    (folder,) = folders(settings)
    folder.conversion_stamp.unlink()
    shutil.rmtree(folder.adapter)
    restore_side_files(STORE, plan(settings))
    assert folder.model.exists()
    shutil.copy(folder.model, folder.hugging_face / "model.safetensors")
    restore_side_files(STORE, plan(settings))
    assert not folder.model.exists()
