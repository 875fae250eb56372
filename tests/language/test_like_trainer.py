"""A Hugging Face model trains as in its own Trainer, with no key for that in the config."""

import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

import stagewise
import tuning
from harness import evaluate, load, result, rows, train, train_on, train_through, uninterrupted
from language_harness import BATCH, LORA, folders, language, opened
from stagewise import StagewiseError

pytestmark = pytest.mark.slow

SMALL_STEPS = {"_target_": "torch.optim.SGD", "lr": 1e-3}


@pytest.fixture
def stored(project):
    """Saves a model, and returns a config that trains it on all rows at once."""

    def save(*stages, dtype=torch.bfloat16, built_with=None, **sections):
        tuning.llama(**(built_with or {})).to(dtype).save_pretrained("base")
        model = {"_target_": "tuning.pretrained", "folder": str(project / "base")}
        loader = {"batch_size": 24, "shuffle": False}
        return language(*stages, **{"model": model, "loader": loader, "optimizer": SMALL_STEPS, **sections})

    return save


def by_hand(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), SMALL_STEPS["lr"])
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(**BATCH)
        getattr(output, "loss", output).backward()
        optimizer.step()
    return model.state_dict()


def assert_weights(folder, expected):
    torch.testing.assert_close(stagewise.read_weights(folder.checkpoint), dict(expected), atol=2e-7, rtol=0)


def test_weights_stored_in_16_bits_train_in_32_through_a_kill_a_hand_off_and_evaluation(stored):
    settings = stored({"name": "a", "steps": 3}, {"name": "b", "steps": 2}, checkpoint={"every_steps": 1})
    model = tuning.pretrained(dtype=torch.float32)
    assert_weights(train_through(settings, "on_train_batch_start 2 crash"), by_hand(model, 5))
    assert evaluate(settings)["metrics"]["loss"] == pytest.approx(model(**BATCH).loss.item(), rel=1e-6)
    for trained in (stagewise.load("results/toy/b"), opened("results/toy/b/huggingface")):
        torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-7, rtol=0)


def test_so_they_do_under_fsdp(stored):
    settings = stored({"name": "a", "steps": 2}, {"name": "b", "steps": 1})
    assert_weights(train_on(2, settings, strategy="fsdp"), by_hand(tuning.pretrained(dtype=torch.float32), 3))


def test_so_they_do_within_a_wrapper(stored):
    settings = stored({"name": "a", "steps": 2}, model="tuning.WithHead")
    torch.manual_seed(0)
    expected = by_hand(tuning.WithHead().float(), 2)
    assert_weights(train(settings), expected)


def test_so_they_do_in_mixed_precision(stored):
    folder = train(stored({"name": "a", "steps": 2}, trainer={"precision": "bf16-mixed"}))
    before, after = load_file("base/model.safetensors"), stagewise.read_weights(folder.checkpoint)
    assert (after["lm_head.weight"] != before["lm_head.weight"]).all()


@pytest.mark.parametrize(
    "start",
    [{}, {"parent": "none", "init": {"from": "stage:a"}}, {"parent": "none", "average": {"a": 1}}],
    ids=["hand-off", "init", "average"],
)
def test_a_base_that_was_trained_in_32_bits_keeps_them_under_an_adapter(stored, start):
    first, second = folders(stored({"name": "a", "steps": 2}, {"name": "b", "steps": 1, "adapter": LORA, **start}))
    torch.testing.assert_close(*(load_file(one.model)["lm_head.weight"] for one in (first, second)), atol=0, rtol=0)


def test_a_frozen_base_stays_small_unless_some_of_it_trains(stored):
    def types(**adapter):
        settings = stored(adapter={**LORA, **adapter}, checkpoint={"every_steps": 1})
        (folder,) = folders(settings)
        return {("lora" in key, value.dtype) for key, value in load(folder.path)["state_dict"].items()}

    assert types() == {(True, torch.float32), (False, torch.bfloat16)}
    assert types(modules_to_save=["lm_head"]) == {(True, torch.float32), (False, torch.float32)}


def test_unfreezing_weights_of_16_bits_during_training_is_refused(stored):
    with pytest.raises(StagewiseError, match="16 bits.* dtype: float32"):
        train(stored(adapter=LORA, callbacks=[{"_target_": "tuning.Unfreezer"}]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rotary_frequencies_keep_their_bits_in_true_16_bit_precision(stored, dtype):
    spy = [{"_target_": "tuning.RotarySpy"}]
    (folder,) = folders(stored(dtype=dtype, trainer={"precision": "bf16-true"}, callbacks=spy, adapter=LORA))
    expected = tuning.pretrained(dtype=torch.bfloat16).model.rotary_emb.inv_freq
    teacher = stagewise.Trained(folder.path).to(torch.bfloat16)
    for found in (torch.load("frequencies.pt"), teacher.model.rotary_emb.inv_freq):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert {one.dtype for one in stagewise.load(folder.path).parameters()} == {torch.bfloat16}


def test_the_average_of_weights_of_16_bits_has_32(stored):
    optimizer, stage = {**SMALL_STEPS, "lr": 0.1}, {"name": "a", "steps": 1}
    (folder,) = folders(stored(stage, trainer={"precision": "bf16-true"}, ema={"decay": 0.999}, optimizer=optimizer))
    before = load_file("base/model.safetensors")["lm_head.weight"].float()
    after = load(folder.path)["state_dict"]["model.lm_head.weight"].float()
    assert not torch.equal(before, after)
    expected = before + 0.001 * (after - before)
    torch.testing.assert_close(load_file(folder.model)["lm_head.weight"], expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("adapter", [None, LORA])
def test_dropout_is_on_as_in_a_model_that_is_built_in_train_mode(stored, adapter):
    dropout = {"attention_dropout": 0.5}
    settings = stored(dtype=torch.float32, built_with=dropout, adapter=adapter, checkpoint={"every_steps": 1})
    expected = uninterrupted({**settings, "model": {"_target_": "tuning.llama", **dropout}})
    assert result(train_through(settings, "on_train_batch_start 2 crash").path) == expected
    assert result(train({**settings, "modes": {"trainable": "eval"}}).path)["state_dict"] != expected["state_dict"]


def test_a_part_that_no_optimizer_holds_or_that_the_code_has_put_into_eval_mode_stays_so(stored):
    (row,) = rows(train(stored({"name": "a", "steps": 1}, model="tuning.Distiller", optimizer=None)).path)
    modes = {"student": 1, "late": 1, "teacher": 0, "silenced": 0, "late_and_silenced": 0}
    assert {name: row[name] for name in modes} == modes


@pytest.mark.parametrize("micro_batch_size", [4, 2])
def test_packed_documents_do_not_attend_to_each_other(stored, micro_batch_size):
    collate = {"_target_": "transformers.DataCollatorWithFlattening"}
    loader = {"batch_size": 4, "micro_batch_size": micro_batch_size, "collate": collate}
    data = {"_target_": "tuning.documents", "splits": {"test": None}}
    settings = stored({"name": "a", "steps": 1}, dtype=torch.float32, data=data, loader=loader)
    options = {"optim": "sgd", "learning_rate": 1e-3, "max_grad_norm": 0, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments("stock", max_steps=1, disable_tqdm=True, report_to=[], **options)
    stock = transformers.Trainer(
        tuning.pretrained(), arguments, transformers.DataCollatorWithFlattening(), tuning.documents()
    )
    stock.train()
    assert_weights(train(settings), stock.model.state_dict())
    one_by_one = stock.model(**tuning.padding()([{**row, "labels": row["input_ids"]} for row in tuning.documents()]))
    assert evaluate(settings)["metrics"]["loss"] == pytest.approx(one_by_one.loss.item(), rel=1e-6)


def test_exports_and_generate_keep_the_cache(stored):
    (folder,) = folders(stored({"name": "a", "steps": 1}))
    assert json.loads((folder.hugging_face / "config.json").read_text())["use_cache"] is True
    assert stagewise.load(folder.path).config.use_cache
    teacher, lengths = stagewise.Trained(folder.path), []
    teacher.model.embed_tokens.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    teacher.generate(torch.tensor([[3, 4, 5]]), min_new_tokens=3, max_new_tokens=3)
    assert lengths == [3, 1, 1]


@pytest.mark.parametrize("model", ["llama", "gpt2", "wrapped", "bart_decoder"])
def test_a_metric_compares_each_position_with_the_label_that_the_loss_does(model):
    perplexity = {"_target_": "torchmetrics.text.Perplexity", "ignore_index": -100}
    metrics = {"perplexity": perplexity, "entropy": "tuning.entropy", "by_itself": "tuning.entropy_of_next"}
    found = evaluate(language({"name": "a", "steps": 1}, model=f"tuning.{model}", metrics=metrics))["metrics"]
    assert math.log(found["perplexity"]) == pytest.approx(found["loss"], rel=1e-5)
    assert found["entropy"] == pytest.approx(found["loss"], rel=1e-5)
    assert model == "bart_decoder" or found["by_itself"] == pytest.approx(found["loss"], rel=1e-5)


def test_a_stage_that_unfreezes_some_of_a_small_base_raises_no_alarm_at_its_hand_off(stored):
    stages = {"name": "a", "steps": 1}, {"name": "b", "steps": 1, "trainable": ["lm_head.*"]}
    types = [
        load(one.path)["state_dict"]["model.lm_head.weight"].dtype for one in folders(stored(*stages, adapter=LORA))
    ]
    assert types == [torch.bfloat16, torch.float32]
