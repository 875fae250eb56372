"""`Chat`, `DPO` and `GRPO`, against TRL's trainers and hand-written loops."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch

import chatting
import stagewise
from harness import (
    STORE,
    config,
    elsewhere,
    launch,
    load,
    plan,
    result,
    rows,
    run_all,
    stop_at,
    train,
    train_on,
    uninterrupted,
)
from objective_setups import CHAT, DPO, GRPO, LORA
from stagewise.errors import StagewiseError
from stagewise.report.page import write_report
from stagewise.training.post_training.rewards import reward_functions, rewards_of

pytestmark = pytest.mark.slow

OF_TRL = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def moved(model):
    """A copy with other weights, as after some training."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def assert_same_step(loss, model, expected_loss, expected_model):
    loss.backward()
    expected_loss.backward()
    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-5)
    found, expected = ({name: one.grad for name, one in one.named_parameters()} for one in (model, expected_model))
    assert max(one.abs().max() for one in expected.values()) > 1e-2
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("form", ["plain", "messages", "plain without prompt", "messages without prompt"])
def test_dpo_has_the_loss_and_gradients_of_trl(form):
    import datasets
    import trl

    data = [
        {key: row[key] for key in ("prompt", "chosen", "rejected")}
        for row in chatting.sums(as_messages="messages" in form)[:4]
    ]
    if "without" in form:
        data = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in data]
    start = chatting.model()
    ours, theirs = moved(start), moved(start)
    arguments = trl.DPOConfig(beta=0.5, **OF_TRL)
    trainer = trl.DPOTrainer(
        theirs,
        copy.deepcopy(start),
        arguments,
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=chatting.tokenizer(),
    )
    objective = stagewise.DPO(chatting.tokenizer(), beta=0.5)
    objective.reference.take(start)
    expected = trainer.compute_loss(theirs, trainer.data_collator(list(trainer.train_dataset)))
    assert_same_step(objective(ours, data)["loss"], ours, expected, theirs)


@pytest.mark.parametrize(("as_messages", "beta"), [(True, 0.1), (False, 0.0)])
def test_grpo_has_the_loss_and_gradients_of_trl_on_the_same_rollouts(as_messages, beta):
    import datasets
    import trl

    data = [{key: row[key] for key in ("prompt", "total")} for row in chatting.sums(as_messages=as_messages)[:4]]
    start, functions = chatting.model(), [chatting.digits, chatting.is_short]
    ours, theirs = moved(start), moved(start)
    objective = stagewise.GRPO(
        chatting.tokenizer(), functions, generations=4, max_new_tokens=12, temperature=0.8, beta=beta
    )
    objective.reference.take(start)
    torch.manual_seed(0)
    _, completions, mask = objective.sample(ours, data)
    assert 0 < mask.all(1).sum() < 16  # some have ended, and some are cut off
    torch.manual_seed(0)
    found = objective(ours, data)

    arguments = trl.GRPOConfig(
        num_generations=4, per_device_train_batch_size=16, max_completion_length=12, temperature=0.8, **OF_TRL
    )
    trainer = trl.GRPOTrainer(
        theirs, functions, arguments, datasets.Dataset.from_list(data), processing_class=chatting.tokenizer()
    )
    trainer.beta, trainer.ref_model, trainer.current_gradient_accumulation_steps = beta, start, 1
    if beta:
        trl.trainer.utils.add_fused_lm_head(start, temperature=0.8)
    theirs.train().generate = lambda input_ids, **_: torch.cat([input_ids, completions], 1)
    batch = trainer._generate_and_score_completions([row for row in data for _ in range(4)])
    assert_same_step(found["loss"], ours, trainer.compute_loss(theirs, batch), theirs)


@pytest.mark.parametrize("as_messages", [True, False])
def test_a_reward_model_gives_the_rewards_that_it_gives_in_trl(as_messages):
    import datasets
    import transformers
    import trl

    chatting.model().save_pretrained("judge")
    transformers.AutoModelForSequenceClassification.from_pretrained("judge", num_labels=1).save_pretrained("judge")
    chatting.tokenizer().save_pretrained("judge")
    data = [{"prompt": row["prompt"]} for row in chatting.sums(as_messages=as_messages)[2:6]]
    texts = ["1", "", "123", "9=9"]
    completions = [[{"role": "assistant", "content": text}] if as_messages else text for text in texts]
    arguments = trl.GRPOConfig(num_generations=2, model_init_kwargs=None, **OF_TRL)
    trainer = trl.GRPOTrainer(
        chatting.model(), "judge", arguments, datasets.Dataset.from_list(data), processing_class=chatting.tokenizer()
    )
    expected = trainer._calculate_rewards(data, [row["prompt"] for row in data], completions, [[]] * 4)[:, 0]
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("judge")
    ((name, function),) = reward_functions([judge]).items()
    torch.testing.assert_close(rewards_of(name, function, data, texts, [[]] * 4, torch.device("cpu")), expected)

    spec = {"_target_": "transformers.AutoModelForSequenceClassification.from_pretrained", "_args_": ["judge"]}
    folder = train(config(CHAT, objective={**GRPO, "rewards": [spec, "chatting.digits"]}))
    assert len({row["reward/judge"] for row in rows(folder.path)}) > 1
    assert b"score.weight" not in folder.checkpoint.read_bytes()


def test_dpo_logs_the_divergence_from_its_reference_and_counts_its_tokens():
    start, data = chatting.model(), chatting.sums()[:4]
    model, collate, by_answer = moved(start), stagewise.Chat(chatting.tokenizer()), []
    alone = [collate([{**row, "completion": row[side]}]) for side in ("chosen", "rejected") for row in data]
    for batch in alone:
        now, before = (torch.distributions.Categorical(logits=one(**batch).logits[0, :-1]) for one in (model, start))
        by_answer.append(torch.distributions.kl_divergence(now, before)[batch["labels"][0, 1:] >= 0])
    found = stagewise.DPO(chatting.tokenizer(), reference=start)(model, data)
    torch.testing.assert_close(found["kl"], torch.cat(by_answer).mean())
    folder = train(config(CHAT, objective=DPO, loader={"shuffle": False, "micro_batch_size": 2}))
    assert rows(folder.path)[0]["tokens"] == sum(batch["input_ids"].numel() for batch in alone)


def test_a_missing_reward_is_left_out_of_the_logged_means():
    objective = {**GRPO, "rewards": ["chatting.of_even_totals"]}
    settings = config(CHAT, objective=objective, loader={"micro_batch_size": 1, "batch_size": 8})
    run_all(settings)
    assert [row["reward"] for row in rows("results/toy/a")] == [-1] * 6
    assert json.loads(Path("results/toy/a/validation.json").read_text())["metrics"]["reward"] == -1


def test_grpo_samples_from_the_policy_whatever_the_models_own_settings():
    model, objective = chatting.model(), stagewise.GRPO(chatting.tokenizer(), [chatting.digits], max_new_tokens=8)
    torch.manual_seed(0)
    expected = objective.sample(model, chatting.sums()[:2])[1]
    model.generation_config.update(do_sample=True, typical_p=0.2, top_k=2, min_new_tokens=8, suppress_tokens=[3, 4])
    torch.manual_seed(0)
    assert torch.equal(objective.sample(model, chatting.sums()[:2])[1], expected)
    assert model.generation_config.top_k == 2


def test_grpo_scores_a_padded_prompt_as_the_model_does_alone():
    model, data = chatting.model("gpt2").eval(), chatting.sums()[::5]
    objective = stagewise.GRPO(chatting.tokenizer(), [chatting.digits], generations=2, max_new_tokens=4)
    inputs, completions, mask = objective.sample(model, data)
    found = objective._log_probabilities(model, inputs, completions)
    for at, length in enumerate(mask.sum(1)):
        alone = inputs["input_ids"][at][inputs["attention_mask"][at].bool()]
        expected = model(alone[None]).logits[0, :-1].log_softmax(1).gather(1, alone[1:, None])[-length:, 0]
        torch.testing.assert_close(found[at, :length], expected)


def test_a_group_of_equal_or_missing_rewards_has_no_advantage():
    groups = torch.tensor([[0.1, 0.1, 0.1], [math.nan] * 3, [math.nan, 7, math.nan], [1, math.nan, 3]])
    expected = torch.tensor([[0.0] * 3] * 3 + [[-(0.5**0.5), 0, 0.5**0.5]])
    assert not stagewise.GRPO.advantages(groups)[:3].any()
    torch.testing.assert_close(stagewise.GRPO.advantages(groups), expected, atol=1e-4, rtol=0)


def test_chat_labels_only_the_answers():
    tokenizer = chatting.tokenizer()
    turns = [("user", "1+1="), ("assistant", "2"), ("user", "+9="), ("assistant", "11")]
    data = [
        {"messages": [{"role": role, "content": text} for role, text in turns]},
        chatting.sums()[1],
        chatting.sums(as_messages=False)[1],
    ]
    batch = stagewise.Chat(tokenizer)(data)
    assert [tokenizer.decode(row[row >= 0]) for row in batch["labels"]] == ["2<end>11<end>", "8<end>", "8<end>"]
    assert torch.equal(batch["labels"][batch["labels"] >= 0], batch["input_ids"][batch["labels"] >= 0])
    assert tokenizer.decode(batch["input_ids"][1][batch["attention_mask"][1].bool()]) == "u:7+1=<end>a:8<end>"


@pytest.mark.parametrize("adapter", [None, LORA], ids=["whole", "adapter"])
def test_the_reference_is_the_model_as_each_stage_began_and_dropout_is_off_meanwhile(adapter):
    stages = [{"name": "sft", "steps": 3}, {"name": "a", "steps": 3, "objective": DPO}, {"name": "b", "steps": 3}]
    model = {"_target_": "chatting.model", "kind": "gpt2"}
    run_all(config(CHAT, model=model, adapter=adapter, stages=stages))
    for parent, name in (("sft", "a"), ("a", "b")):
        assert rows(f"results/toy/{name}")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
        by_hand = stagewise.DPO(chatting.tokenizer(), 0.5, stagewise.load(f"results/toy/{parent}"))
        expected = by_hand(stagewise.load(f"results/toy/{name}"), chatting.sums("validation"))["loss"].item()
        assert expected != pytest.approx(math.log(2), abs=1e-3)
        assert json.loads(Path(f"results/toy/{name}/validation.json").read_text())["metrics"]["loss"] == pytest.approx(
            expected, rel=1e-4
        )
    kept = load("results/toy/b")["state_dict"]["loss.reference._extra_state"]
    assert all("lora" in name for name in kept) == bool(adapter)


def test_dropout_is_on_again_after_the_objective():
    def first_loss(objective):
        stages = [
            {"name": "a", "steps": 1, "objective": objective, "optimizer": {"lr": 0}},
            {"name": "b", "steps": 1, "objective": None},
        ]
        return rows(train(config(CHAT, model={"_target_": "chatting.model", "kind": "gpt2"}, stages=stages)).path)[0][
            "loss"
        ]

    assert first_loss(DPO) == first_loss(None)


def test_grpo_raises_the_reward_and_the_report_shows_its_completions():
    stages = [{"name": "before", "steps": 0}, {"name": "after", "steps": 20, "select": "best"}]
    settings = config(CHAT, objective=GRPO, stages=stages, validation={"every_steps": 10})
    run_all(settings)
    before, after = (
        json.loads(Path(f"results/toy/{name}/validation.json").read_text()) for name in ("before", "after")
    )
    assert after["metrics"]["reward"] > before["metrics"]["reward"] + 1
    assert after["metrics"]["kl"] > before["metrics"]["kl"] == 0
    assert {"reward", "kl", "length", "generated_tokens"} < rows("results/toy/after")[0].keys()
    assert rows("results/toy/after")[-1]["tokens"] == sum(
        4 * row["generated_tokens"] for row in rows("results/toy/after")
    )
    logged = [row["val_reward"] for row in rows("results/toy/after") if "val_reward" in row]
    assert after["metrics"]["reward"] == pytest.approx(max(logged))
    write_report(STORE, plan(settings))
    assert "user: 7+1=" in Path("results/toy/report.html").read_text()
    assert after["texts"][0]["reward"] == sum(map(str.isdigit, after["texts"][0]["completion"]))


@pytest.mark.parametrize(("objective", "strategy"), [(GRPO, "ddp"), (DPO, "zero")], ids=["GRPO", "DPO"])
def test_a_stopped_stage_resumes_on_two_processes_with_the_same_bits(objective, strategy):
    settings = config(
        CHAT, objective=objective, adapter=LORA, loader={"micro_batch_size": 2}, callbacks=["toys.Saboteur"]
    )
    with elsewhere("uninterrupted"):
        expected = result(train(settings).path)
    stopped = stop_at(settings, 3)
    resumed = train_on(2, settings, strategy=strategy)
    assert (resumed.path, resumed.record().attempts) == (stopped.path, 2)
    assert result(resumed.path) == expected


def test_a_killed_grpo_stage_resumes_on_another_process_count_with_the_same_bits():
    settings = config(CHAT, objective=GRPO, loader={"micro_batch_size": 2}, callbacks=["toys.Saboteur"])
    settings = config(settings, checkpoint={"every_steps": 2})
    Path("trouble").write_text("on_train_batch_end 3 SIGKILL")
    killed = launch(config(settings, resources={"processes": 2}))
    assert "SIGKILL" in killed.record().error
    assert launch(settings).path == killed.path
    assert "Resuming at step 2" in killed.train_log.read_text()
    assert result(killed.path) == uninterrupted(settings)


def test_under_fsdp_dpo_needs_a_reference_and_grpo_is_refused(capfd):
    reference = {"_target_": "stagewise.Trained", "folder": "${result:parent}"}
    settings = config(CHAT, loader={"micro_batch_size": 2})

    def second(objective):
        return config(settings, stages=[{"name": "a", "steps": 1}, {"name": "b", "steps": 2, "objective": objective}])

    with elsewhere("alone"):
        run_all(second(DPO))
        expected = stagewise.load("results/toy/b").state_dict()
    sharded = {"resources": {"processes": 2}, "trainer": {"strategy": "fsdp"}}
    run_all(config(second({**DPO, "reference": reference}), **sharded))
    torch.testing.assert_close(stagewise.load("results/toy/b").state_dict(), expected)
    for objective, message in (
        (DPO, "Give it a `reference`"),
        ({**GRPO, "reference": reference}, "cannot generate under fsdp"),
    ):
        assert message in train_on(2, second(objective), strategy="fsdp").record().error


@pytest.mark.parametrize(
    ("rewards", "row", "message"),
    [
        (lambda completions: [1.0], {}, "<lambda> returned 1 values for 2 completions"),
        (lambda completions: 1.0, {}, "<lambda> returned a float"),
        (lambda completions: [1.0, math.inf], {}, r"The row .*0\+0=.* got inf from the reward function <lambda>"),
        (lambda completions: ["1", "0"], {}, "got '1' from"),
        (lambda completions, answer: [0, 1], {}, 'has no "answer", which the reward function <lambda> takes'),
        (chatting.digits, {"prompt": None}, 'has no "prompt". Its columns are: total'),
        (chatting.digits, {"prompt": []}, "neither text nor a list of messages"),
        (chatting.digits, {"prompt": [{"role": "user", "content": None}]}, "neither text nor a list of messages"),
        (chatting.digits, {"prompt": [1, 2]}, "neither text nor a list of messages"),
        (chatting.digits, {"prompt": [{"role": "user", "content": "1"}]}, "the tokenizer has no chat template"),
    ],
)
def test_bad_rows_and_rewards_are_named(rewards, row, message):
    objective = stagewise.GRPO(chatting.tokenizer(None), [rewards], generations=2, max_new_tokens=2)
    with pytest.raises(StagewiseError, match=message):
        objective(chatting.model(), [{"prompt": "0+0=", "total": 0, **row}])
