import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers

import stagewise
import toys
import tuning
from harness import (
    STORE,
    bits,
    command,
    config,
    elsewhere,
    load,
    plan,
    result,
    stop_at,
    train,
    train_on,
    train_through,
    uninterrupted,
)
from language_harness import BATCH, LORA, assert_same_answers, folders, language, logits, opened
from stagewise.config.instantiate import build
from stagewise.data.seeds import derive_seed, reseed
from stagewise.errors import StagewiseError

pytestmark = pytest.mark.slow
BASE = {"name": "base", "steps": 6}
VERA = {"r": 2, "target_modules": ["q_proj"]}
PROMPT = {"_target_": "peft.PromptTuningConfig", "task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
# These need their PeftModel.
KEPT = {
    "prompt": {**PROMPT, "prompt_tuning_init": "SAMPLE_VOCAB"},
    "encoder": {**PROMPT, "_target_": "peft.PromptEncoderConfig", "encoder_hidden_size": 4},
    "vera": {"_target_": "peft.VeraConfig", **VERA},
    "tiny": {"_target_": "peft.TinyLoraConfig", **VERA},
    "lily": {"_target_": "peft.LilyConfig", **VERA},
}


def tuned(name="tuned", steps=6, **settings):
    return {"name": name, "steps": steps, "adapter": {**LORA, **settings}}


def validation_loss(folder):
    return json.loads((folder.path / "validation.json").read_text())["metrics"]["loss"]


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_fresh_adapter_changes_no_output(settings):
    base, fresh = folders(language(BASE, tuned(steps=0, **settings)))
    assert any("lora_A" in key for key in load(fresh.path)["state_dict"])
    assert_same_answers(stagewise.load(fresh.path), stagewise.load(base.path))
    assert not torch.allclose(logits(stagewise.load(base.path)), logits(tuning.llama()), atol=0.01)


@pytest.mark.parametrize(
    ("sections", "settings"),
    [
        ({}, {}),
        ({"ema": {"decay": 0.5}}, {"use_dora": True, "modules_to_save": ["norm"]}),
        ({"model": {"_target_": "tuning.llama", "tie_word_embeddings": True}}, {"target_modules": ["embed_tokens"]}),
    ],
)
def test_only_the_adapter_trains_and_each_export_gives_the_trained_model(sections, settings):
    base, adapted = folders(language(BASE, tuned(**settings), **sections))
    trained = stagewise.load(adapted.path)
    assert not torch.allclose(logits(trained), logits(opened(base.hugging_face)), atol=0.01)
    assert_same_answers(opened(adapted.hugging_face), trained)
    assert validation_loss(adapted) == pytest.approx(opened(adapted.hugging_face)(**BATCH).loss.item(), rel=1e-5)
    assert_same_answers(peft.PeftModel.from_pretrained(opened(base.hugging_face), adapted.adapter), trained)


def test_an_adapter_trains_as_in_a_loop_with_peft_itself():
    sections = {"adapter": LORA, "loader": {"shuffle": False}}
    fresh, trained = folders(language({"name": "fresh", "steps": 0}, {"name": "trained", "steps": 6}, **sections))
    model = peft.PeftModel.from_pretrained(tuning.llama(), fresh.adapter, is_trainable=True)
    optimizer, rows = torch.optim.AdamW(model.parameters(), lr=0.01), list(tuning.rows())
    for start in range(0, 24, 4):
        optimizer.zero_grad()
        model(**tuning.padding()(rows[start : start + 4])).loss.backward()
        optimizer.step()
    assert torch.equal(logits(stagewise.load(trained.path)), logits(model))


@pytest.mark.parametrize("sections", [{"adapter": {**LORA, "lora_dropout": 0.2}}, {"model": "tuning.wrapped"}])
def test_an_adapter_resumes_exactly_and_carries_on_into_later_stages(sections):
    sections = {**sections, "checkpoint": {"every_steps": 2}, "ema": {"decay": 0.9}}
    whole = uninterrupted(language({"name": "a", "steps": 12}, **sections))
    stages = {"name": "a", "steps": 5}, {"name": "b", "steps": 7}
    troubles = "on_train_batch_start 3 crash", "on_train_batch_start 8 SIGTERM"
    found = result(train_through(language(*stages, **sections), *troubles).path)
    for part in ("state_dict", "optimizer_states", "ema_state_dict"):
        assert found[part] == whole[part]
    assert found["rows"] == whole["rows"][5:]


def test_an_adapter_resumes_exactly_on_two_processes():
    settings, on_two = language(tuned()), partial(train_on, 2)
    whole = uninterrupted(settings, on_two)
    Path("trouble").write_text("on_train_batch_start 2 SIGTERM")
    assert on_two(settings).record().state == "interrupted"
    assert result(on_two(settings).path) == whole
    assert whole["rows"][-1]["tokens"] == BATCH["attention_mask"].sum()


@pytest.mark.parametrize("strategy", ["fsdp", "zero"])
def test_an_adapter_on_shares_has_the_bits_of_one_process_and_is_merged(strategy):
    settings = language(tuned(), loader={"micro_batch_size": 2}, callbacks=["toys.Saboteur"])
    Path("trouble").write_text("on_train_batch_start 2 SIGTERM")
    trainer = {"strategy": strategy, "recompute": "model.layers.*"}
    assert train_on(2, settings, **trainer).record().state == "interrupted"
    folder = train_on(2, settings, **trainer)
    with elsewhere("alone"):
        alone = folders(settings)[0].path.absolute()
    assert result(folder.path) == result(alone)
    assert bits(load(folder.path)["merged_state_dict"]) == bits(load(alone)["merged_state_dict"])
    folders(config(settings, resources={"processes": 2}, trainer=trainer))
    assert_same_answers(opened(folder.hugging_face), stagewise.load(alone))


@pytest.mark.parametrize("adapter", [None, {**LORA, "lora_alpha": 2}])
def test_an_adapter_that_is_dropped_or_changed_is_merged_first(adapter):
    after = {"name": "after", "steps": 0, "adapter": adapter}
    adapted, merged, last = folders(language(tuned(), after, {"name": "last", "steps": 1}))
    assert_same_answers(stagewise.load(merged.path), stagewise.load(adapted.path))
    assert not load(merged.path)["optimizer_states"][0]["state"]
    trains = len(load(last.path)["optimizer_states"][0]["state"])
    assert trains == (4 if adapter else len(list(tuning.llama().parameters())))


def test_an_adapter_replaces_what_the_stage_before_froze_and_trainable_adds_to_it():
    top = {**BASE, "trainable": ["lm_head.*"]}
    _, alone, both = folders(language(top, tuned(), {"name": "both", "steps": 1, "trainable": ["model.norm.*"]}))
    assert [len(load(folder.path)["optimizer_states"][0]["state"]) for folder in (alone, both)] == [4, 5]


def test_a_soup_and_an_init_take_the_merged_weights():
    soup = {"name": "soup", "steps": 0, "average": ["tuned"]}
    copy = {"name": "copy", "parent": "none", "steps": 0, "init": "stage:tuned"}
    adapted, *others = folders(language(tuned(), soup, copy))
    for other in others:
        assert_same_answers(stagewise.load(other.path), stagewise.load(adapted.path))


def wide(**sections):
    model = {"_target_": "tuning.llama", "width": 256}
    return language({"name": "a", "steps": 8}, model=model, adapter=LORA, checkpoint={"every_steps": 2}, **sections)


def test_resume_checkpoints_do_not_repeat_the_base_and_the_result_stands_alone():
    folder = stop_at(wide(ema={"decay": 0.5}), 4)
    adapter_and_moments = 3 * 4 * (4 * 2 * 256)
    assert folder.frozen_weights.stat().st_size > 2e6
    for checkpoint in folder.checkpoints.iterdir():
        assert checkpoint.stat().st_size <= 1.2 * adapter_and_moments + 1e5
    assert "lm_head.weight" in command("inspect", folder.checkpoint_at(4))
    assert torch.equal(
        stagewise.read_weights(folder.checkpoint_at(4))["lm_head.weight"], tuning.llama(256).lm_head.weight
    )
    train(wide(ema={"decay": 0.5}))
    command("clean", "--delete")
    assert not folder.frozen_weights.exists()
    assert logits(stagewise.load(folder.path)).isfinite().all()


def test_a_longer_stage_and_a_step_go_on_from_small_checkpoints(caplog):
    settings = wide()
    settings["checkpoint"]["keep_last"] = 9
    train(settings)
    settings["stages"] += [{"name": "b", "parent": "a@5", "steps": 3}]
    branch = train(settings)
    assert "trained the same steps up to 4" in caplog.text
    assert (
        result(branch.path)["state_dict"]
        == result(STORE.folder(plan(settings).stages[0].fingerprint).path)["state_dict"]
    )


def test_a_damaged_base_is_named_and_nothing_is_lost():
    folder = stop_at(wide(), 4)
    whole = folder.frozen_weights.read_bytes()
    folder.frozen_weights.write_bytes(whole[:5000] + b"?" + whole[5001:])
    with pytest.raises(StagewiseError, match="frozen.ckpt, which holds the frozen weights"):
        train(wide())
    folder.frozen_weights.write_bytes(whole)
    assert result(train(wide()).path) == uninterrupted(wide())


@pytest.mark.parametrize("model", ["tuning.wrapped", "tuning.with_added_adapter"])
def test_a_model_that_the_user_wraps_takes_over_exports_and_hands_back(model):
    stages = [{"name": "wrapped", "steps": 0, "model": model}, {"name": "tuned", "steps": 6}]
    copy = {"name": "copy", "parent": "none", "steps": 0, "init": "stage:tuned"}
    back = {"name": "back", "steps": 0, "model": "tuning.llama"}
    base, fresh, adapted, *plain = folders(language(BASE, *stages, back, copy))
    assert validation_loss(fresh) == validation_loss(base) > validation_loss(adapted)
    trained = stagewise.load(adapted.path)
    assert_same_answers(opened(adapted.hugging_face), trained)
    assert_same_answers(peft.PeftModel.from_pretrained(opened(base.hugging_face), adapted.adapter), trained)
    for folder in plain:
        assert_same_answers(stagewise.load(folder.path), trained)


def test_an_adapter_with_weights_on_its_wrapper_gives_both_folders():
    (folder,) = folders(language(model={"_target_": "tuning.with_vera", **VERA}))
    assert_same_answers(opened(folder.hugging_face), stagewise.load(folder.path))
    assert_same_answers(peft.PeftModel.from_pretrained(tuning.llama(), folder.adapter), stagewise.load(folder.path))


def trained_by_hand(base, adapter, steps):
    reseed(derive_seed(0, "adapter"))
    model = peft.get_peft_model(base, build({"_convert_": "all", **adapter})).train()
    optimizer, rows = torch.optim.AdamW(model.parameters(), lr=0.01), list(tuning.rows())
    for number, step in enumerate(steps):
        reseed(derive_seed(0, "step", step, 0))
        optimizer.zero_grad()
        model(**tuning.padding()(rows[4 * number : 4 * number + 4]), use_cache=False).loss.backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("kind", ["prompt", "tiny"])
def test_a_kind_that_needs_its_peft_model_follows_a_plain_stage_resumes_and_goes_on_as_in_a_loop(kind):
    tuning.llama(attention_dropout=0.3).save_pretrained("base")
    stages = BASE, {"name": "a", "steps": 4, "adapter": KEPT[kind]}, {"name": "b", "steps": 2}
    sections = {"loader": {"shuffle": False}, "checkpoint": {"every_steps": 2}, "data": {"_target_": "tuning.table"}}
    settings = language(*stages, model="tuning.pretrained", **sections)
    train_through(settings, "on_train_batch_start 9 crash")
    base, _, last = folders(settings)
    expected = trained_by_hand(opened(base.hugging_face), KEPT[kind], range(6, 12))
    torch.testing.assert_close(stagewise.load(last.path).state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert_same_answers(stagewise.load(last.path), expected)
    tested = json.loads((last.path / "test.json").read_text())["metrics"]["loss"]
    assert [validation_loss(last), tested] == pytest.approx(2 * [expected(**BATCH).loss.item()], rel=1e-5)
    assert_same_answers(peft.PeftModel.from_pretrained(opened(base.hugging_face), last.adapter), expected)
    assert last.hugging_face.exists() == (kind == "tiny")
    Path("copy").mkdir()
    for name in ("config.yaml", "model.safetensors", "probe.pt"):
        shutil.copy(last.path / name, "copy")
    assert_same_answers(stagewise.load("copy"), expected)


def test_the_exports_of_such_a_kind_hold_its_average():
    (folder,) = folders(language(adapter=KEPT["tiny"], ema={"decay": 0.8}))
    trained, checkpoint = stagewise.load(folder.path), load(folder.path)
    name = next(name for name, weight in trained.named_parameters() if weight.requires_grad)
    assert torch.equal(trained.state_dict()[name], checkpoint["ema_state_dict"][name])
    assert not torch.equal(trained.state_dict()[name], checkpoint["state_dict"][f"model.{name}"])
    assert_same_answers(peft.PeftModel.from_pretrained(tuning.llama(), folder.adapter), trained)


def test_the_adapter_of_a_prompt_is_that_of_the_best_step():
    sections = {"select": "best", "validation": {"every_steps": 2}, "score": {"loss": "max"}}
    (folder,) = folders(language(adapter=KEPT["encoder"], **sections))
    assert folder.record().step == 2
    assert_same_answers(peft.PeftModel.from_pretrained(tuning.llama(), folder.adapter), stagewise.load(folder.path))


def test_such_a_kind_is_merged_for_the_next_stage_where_it_can_be():
    stages = {"name": "a", "steps": 3, "adapter": KEPT["vera"]}, {"name": "b", "steps": 0, "adapter": PROMPT}
    adapted, after = folders(language(*stages))
    assert not torch.allclose(logits(stagewise.load(adapted.path)), logits(tuning.llama()), atol=1e-4)
    assert_same_answers(stagewise.load(after.path).get_base_model(), stagewise.load(adapted.path))


@pytest.mark.parametrize("kind", ["prompt", "lily"])
def test_an_adapter_that_cannot_be_merged_is_never_left_behind(kind):
    first = {"name": "a", "steps": 1, "adapter": KEPT[kind]}
    (folder,) = folders(language(first))
    for after, message in [
        ({"adapter": None}, "stage before has an adapter that cannot be merged"),
        ({"adapter": LORA}, "stage before has an adapter that cannot be merged"),
        ({"parent": "none", "init": "stage:a"}, "init.* has an adapter that is not merged"),
        ({"parent": "none", "init": str(folder.model)}, "init.* has an adapter that is not merged"),
        ({"parent": "none", "average": ["a"]}, "average.* has an adapter that is not merged"),
        ({"parent": "none", "init": str(folder.adapter)}, "only PEFT can load"),
        ({"parent": "none", "init": str(folder.adapter), "adapter": KEPT[kind]}, "only PEFT can load"),
    ]:
        with pytest.raises(StagewiseError, match=message):
            train(language(first, {"name": "b", "steps": 0, **after}))


def test_within_a_users_module_the_peft_model_takes_the_language_models_place():
    first = {"name": "a", "steps": 3, "adapter": PROMPT, "trainable": ["head.*", "*.lm_head.*"]}
    settings = language(first, model="tuning.Scorer", optimizer=None)
    settings["data"]["splits"]["validation"] = None
    (folder,) = folders(settings)
    trained = stagewise.load(folder.path).body
    assert not torch.equal(trained.lm_head.weight, tuning.llama().lm_head.weight)
    assert_same_answers(peft.PeftModel.from_pretrained(tuning.llama(), folder.adapter), trained)
    settings["stages"].append({"name": "b", "steps": 0, "adapter": None})
    with pytest.raises(StagewiseError, match="cannot be merged"):
        train(settings)


def test_a_result_in_which_such_a_kind_was_left_in_place_still_opens(monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr("stagewise.weights.loading.adapter_folders.needs_wrapper", lambda wrapper: False)
        folder = train(language(adapter=KEPT["tiny"]))
        trained = stagewise.load(folder.path)
    assert_same_answers(stagewise.load(folder.path), trained)


def test_a_prompt_that_opens_as_another_model_fails_its_rule():
    tuning.llama().save_pretrained("base")
    with pytest.raises(StagewiseError, match="adapter/ .*PeftModel.from_pretrained.* output"):
        folders(language(adapter=PROMPT, model="tuning.pretrained_with_hook"))


def test_biases_that_the_adapter_saves_come_back():
    (folder,) = folders(language(tuned(bias="all"), model={"_target_": "tuning.llama", "attention_bias": True}))
    reopened = peft.PeftModel.from_pretrained(tuning.llama(attention_bias=True), folder.adapter)
    assert_same_answers(reopened, stagewise.load(folder.path))


def test_other_weights_that_train_beside_the_adapter_are_saved_with_it_also_by_later_stages():
    stages = {"name": "a", "steps": 2, "trainable": ["lm_head.*"]}, {"name": "b", "steps": 1, "trainable": None}
    for folder in folders(language(*stages, adapter=LORA)):
        assert_same_answers(peft.PeftModel.from_pretrained(tuning.llama(), folder.adapter), stagewise.load(folder.path))


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2", "olora"])
@pytest.mark.parametrize("model", ["tuning.pretrained", "tuning.llama"])
def test_an_adapter_that_is_split_off_its_base_opens_on_the_whole_base(model, init):
    tuning.llama().save_pretrained("base")
    (folder,) = folders(language(tuned(steps=2, init_lora_weights=init), model=model))
    assert_same_answers(peft.PeftModel.from_pretrained(opened("base"), folder.adapter), stagewise.load(folder.path))
    holds_base = any("base_layer" in key for key in stagewise.read_weights(folder.adapter))
    assert holds_base == (init == "pissa_niter_2")


@pytest.mark.parametrize(("saved", "own"), [("pissa", True), (False, "pissa"), ("pissa", "pissa")])
def test_a_folder_of_pefts_keeps_its_meaning_under_another_initialization(saved, own):
    theirs = tuning.wrapped(init_lora_weights=saved)
    theirs(**BATCH).loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    theirs.save_pretrained("theirs")
    folder = train(language(tuned(steps=0, init_lora_weights=own), init="theirs"))
    assert_same_answers(stagewise.load(folder.path), theirs)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [16, 17]},
        {},
    ],
)
def test_added_tokens_are_saved_with_the_adapter(settings):
    tuning.llama(tie_word_embeddings=True).save_pretrained("base")
    (folder,) = folders(language(tuned(steps=2, **settings), model="tuning.with_more_tokens"))
    trained = stagewise.load(folder.path)
    torch.manual_seed(9)
    assert_same_answers(peft.PeftModel.from_pretrained(tuning.with_more_tokens(), folder.adapter), trained)
    assert_same_answers(opened(folder.hugging_face), trained)


def test_a_frozen_pooler_that_the_base_lacks_is_saved_with_the_adapter():
    tuning.masked_bert().save_pretrained("base")
    model = {"_target_": "transformers.AutoModelForSequenceClassification.from_pretrained", "_args_": ["./base"]}
    adapter = {**LORA, "target_modules": ["query"], "task_type": "SEQ_CLS"}
    sections = {"data": {"_target_": "tuning.classified", "splits": {"test": None}}, "loader": {"collate": None}}
    stages = [{"name": name, "steps": 2} for name in "ab"]
    first, second = folders(language(*stages, model=model, adapter=adapter, **sections))
    torch.manual_seed(9)
    reopened = peft.AutoPeftModelForSequenceClassification.from_pretrained(first.adapter)
    assert_same_answers(reopened, stagewise.load(first.path))
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    assert_same_answers(peft.PeftModel.from_pretrained(base, second.adapter), stagewise.load(second.path))


def test_an_adapter_on_a_base_that_an_earlier_stage_has_trained_stays_small():
    tuning.llama().save_pretrained("base")
    base, adapted = folders(language(BASE, tuned(steps=1), model="tuning.pretrained"))
    assert all("lora_" in key for key in stagewise.read_weights(adapted.adapter))
    reopened = peft.PeftModel.from_pretrained(opened(base.hugging_face), adapted.adapter)
    assert_same_answers(reopened, stagewise.load(adapted.path))


def test_an_adapter_on_a_model_of_ones_own_gives_both_exports():
    (folder,) = folders(config(adapter={**LORA, "target_modules": ["head"]}, trainable=["body.*"]))
    merged, inputs = toys.Net().eval(), torch.stack([toys.Points("test")[row][0] for row in range(4)])
    merged.load_state_dict(stagewise.read_weights(folder.model))
    torch.manual_seed(0)
    for model in (merged, peft.PeftModel.from_pretrained(toys.Net(), folder.adapter)):
        torch.testing.assert_close(model(inputs), stagewise.load(folder.path)(inputs))


@pytest.mark.parametrize("model", ["tuning.pretrained", "tuning.llama"])
def test_an_adapter_that_opens_as_another_model_fails_its_rule(model):
    tuning.llama().save_pretrained("base")
    settings = language(tuned(steps=2), model=model, callbacks=["tuning.Rescaler"])
    with pytest.raises(StagewiseError, match="adapter/ .*PeftModel.from_pretrained.* output"):
        folders(settings)
    assert not Path("results/toy/tuned/model.safetensors").exists()


def test_plain_weights_load_into_a_wrapped_model_and_its_copied_modules():
    (base,) = folders(language(BASE))
    model = tuning.wrapped(modules_to_save=["lm_head"])
    stagewise.load_weights(model, base.model)
    assert_same_answers(model, opened(base.hugging_face))
    with pytest.raises(StagewiseError, match="was made for the weights that the model is built with"):
        stagewise.load_weights(tuning.wrapped(use_dora=True), base.model)


@pytest.fixture
def theirs():
    model = tuning.wrapped(init_lora_weights=False)
    model.save_pretrained("theirs")
    return model


@pytest.mark.parametrize(
    ("sections", "has_adapter"),
    [
        ({}, False),
        ({"adapter": LORA}, True),
        ({"adapter": {**LORA, "r": 3}}, True),
        ({"model": "tuning.wrapped"}, True),
        ({"model": "tuning.with_added_adapter"}, True),
    ],
)
def test_a_folder_of_pefts_is_a_source(theirs, sections, has_adapter):
    (folder,) = folders(language({"name": "a", "steps": 0}, init="theirs", **sections))
    assert_same_answers(stagewise.load(folder.path), theirs)
    assert folder.adapter.exists() == has_adapter
    if sections.get("adapter") == LORA:
        assert_same_answers(peft.PeftModel.from_pretrained(tuning.llama(), folder.adapter), theirs)


def test_an_adapter_comes_from_the_hub_with_its_config(theirs, hub):
    hub.commit("org/adapter", {"training_args.bin": b"", **{f.name: f.read_bytes() for f in Path("theirs").iterdir()}})
    shutil.rmtree("theirs")
    assert_same_answers(
        stagewise.load(train(language({"name": "a", "steps": 0}, init="hf://org/adapter")).path), theirs
    )


def test_an_adapters_config_is_part_of_the_fingerprint(theirs):
    before, file = plan(language(init="theirs")).stages[0].fingerprint, Path("theirs/adapter_config.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "lora_alpha": 1}))
    assert plan(language(init="theirs")).stages[0].fingerprint != before


def test_within_a_users_module_the_adapter_belongs_to_the_language_model():
    settings = language(model="tuning.Scorer", optimizer=None, adapter=LORA, trainable=["head.*"])
    settings["data"]["splits"]["validation"] = None
    (folder,) = folders(settings)
    trained = stagewise.load(folder.path)
    assert not torch.equal(trained.head.weight, tuning.Scorer().head.weight)
    assert_same_answers(opened(folder.hugging_face), trained.body)
    assert_same_answers(peft.PeftModel.from_pretrained(tuning.llama(), folder.adapter), trained.body)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"adapter": {**LORA, "target_modules": ["query"]}}, r"config.yaml:\d+: adapter does not fit the model.*query"),
        ({"adapter": "torch.nn.Identity"}, "adapter is a Identity.*peft.LoraConfig"),
        ({"adapter": {**PROMPT, "task_type": None}}, "needs a task_type"),
        ({"adapter": PROMPT, "export": {"tokenizer": "theirs"}}, "export.tokenizer needs the adapter merged"),
        ({"adapter": PROMPT, "export": {"submodule": "model"}}, "export.submodule needs the adapter merged"),
        ({"adapter": KEPT["vera"], "model": "tuning.Distiller", "optimizer": None}, "PeftModel.*LightningModule"),
        ({"adapter": {"_target_": "peft.XLoraConfig", "use_trainable_adapters": True}}, "X-LoRA's experts"),
        ({"adapter": LORA, "model": "tuning.wrapped"}, "`model` builds one of its own"),
        ({"init": "theirs", "model": {"_target_": "tuning.wrapped", "lora_alpha": 1}}, "differs .* in lora_alpha"),
        ({"init": "theirs", "model": {"_target_": "tuning.llama", "width": 12}}, "adapter.* sizes"),
    ],
)
def test_an_adapter_that_cannot_work_is_refused(theirs, sections, message):
    tuning.llama().save_pretrained("base")
    with pytest.raises(StagewiseError, match=message):
        train(language(**sections))
