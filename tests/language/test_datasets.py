import itertools

import datasets
import pytest
import torch
import transformers

import stagewise
import tuning
from harness import result, rows, train, train_through, uninterrupted
from language_harness import language
from stagewise.data.data_sources import as_source
from stagewise.data.hugging_face import shuffle_buffers
from stagewise.data.shards import shard_of_source
from stagewise.errors import StagewiseError

pytestmark = pytest.mark.slow
TABLE, STREAM = {"_target_": "tuning.table"}, {"_target_": "tuning.stream", "seed": 1}


def test_ten_steps_with_padding_and_accumulation_match_the_trainer_of_transformers():
    arguments = transformers.TrainingArguments(
        "theirs",
        max_steps=10,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        max_grad_norm=1.0,
        train_sampling_strategy="sequential",
        logging_steps=1,
        include_num_input_tokens_seen="non_padding",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    theirs = transformers.Trainer(tuning.llama(), arguments, tuning.padding(), tuning.table(60))
    theirs.train()
    settings = language(
        {"name": "a", "steps": 10},
        data={**TABLE, "count": 60},
        loader={"batch_size": 6, "micro_batch_size": 2, "shuffle": False},
        optimizer={"_target_": "torch.optim.AdamW", "lr": 0.01, "weight_decay": 0},
        trainer={"gradient_clip_val": 1.0},
    )
    folder = train(settings)
    torch.testing.assert_close(stagewise.load(folder.path).state_dict(), theirs.model.state_dict(), atol=1e-5, rtol=0)
    for ours, logged in zip(rows(folder.path), theirs.state.log_history[:10], strict=True):
        assert ours["loss"] == pytest.approx(logged["loss"], abs=1e-5)
        assert ours["grad_norm"] == pytest.approx(logged["grad_norm"], rel=1e-5)
        assert ours["tokens"] == logged["num_input_tokens_seen"]


def mix(*members):
    return {"_target_": "stagewise.Mix", "datasets": list(members), "weights": [1, 2]}


def combine(first, second):
    return {"_target_": "stagewise.Combine", "datasets": {"first": first, "second": second}}


@pytest.mark.parametrize(
    ("data", "shards"),
    [
        (TABLE, None),
        (STREAM, None),
        (STREAM, 4),
        (mix(TABLE, {**TABLE, "seed": 1}), None),
        (mix(TABLE, STREAM), None),
        (mix(TABLE, STREAM), 2),
        (
            {"_target_": "stagewise.Weighted", "dataset": {"_target_": "tuning.weighted_table"}, "weights": "weight"},
            None,
        ),
        (combine(TABLE, {**TABLE, "seed": 1}), None),
        (combine(TABLE, STREAM), 2),
    ],
)
def test_datasets_train_with_a_padding_collator_and_resume_exactly(data, shards, caplog):
    model = "tuning.Pairs" if "Combine" in data["_target_"] else "tuning.llama"
    settings = language({"name": "a", "steps": 15}, model=model, data=data, loader={"stream_shards": shards})
    whole = uninterrupted(settings)
    settings["loader"]["workers"] = 2
    folder = train_through(settings, "on_train_batch_start 3 SIGTERM", "on_train_batch_start 8 SIGTERM")
    assert result(folder.path) == whole
    assert whole["rows"][-1]["tokens"] >= 15 * 4 * 4
    assert ("replays" in caplog.text) == (shards is None and "stream" in str(data))


def numbers(count=80):
    return datasets.Dataset.from_dict({"n": range(count)}).to_iterable_dataset(num_shards=4)


def doubled(batch):
    return {"n": [n for number in batch["n"] for n in (number, number + 100)]}


PIPELINES = {
    "shuffled": lambda: numbers().shuffle(seed=1, buffer_size=7),
    "mapped before": lambda: numbers().map(lambda row: {"n": row["n"] + 1}).shuffle(seed=1, buffer_size=7),
    "mapped after": lambda: numbers().shuffle(seed=1, buffer_size=7).map(lambda row: {"n": row["n"] + 1}),
    "batched before": lambda: numbers().map(doubled, batched=True, batch_size=3).shuffle(seed=1, buffer_size=7),
    "batched after": lambda: numbers().shuffle(seed=1, buffer_size=7).map(doubled, batched=True, batch_size=3),
    "filtered": lambda: numbers().shuffle(seed=1, buffer_size=7).filter(lambda row: row["n"] % 3),
    "as tensors": lambda: numbers().shuffle(seed=1, buffer_size=7).with_format("torch"),
    "interleaved": lambda: datasets.interleave_datasets(
        [numbers().shuffle(seed=1, buffer_size=7), numbers()], stopping_strategy="all_exhausted_without_replacement"
    ),
}


def shard(stream, index, count=2):
    return shard_of_source(as_source(stream, shuffle=True), count, index).parts[0].dataset


def values(stream):
    return [int(row["n"]) for row in stream]


@pytest.mark.parametrize("name", PIPELINES)
def test_the_shards_of_a_shuffled_stream_hold_all_of_it_and_their_state_leads_back(name):
    make = PIPELINES[name]
    assert sorted(values(shard(make(), 0)) + values(shard(make(), 1))) == sorted(values(make()))
    first, later = shard(make(), 0), shard(make(), 0)
    later.set_epoch(1)
    order = values(first)
    assert sorted(order) != order != values(later)
    assert not shuffle_buffers(first)
    for taken, _ in enumerate(first, 1):
        resumed = shard(make(), 0)
        resumed.load_state_dict(first.state_dict())
        assert values(resumed) == order[taken:]


def test_a_resume_decodes_no_more_than_a_buffer_again():
    decoded = []
    source = datasets.Dataset.from_dict({"n": range(4000)}).to_iterable_dataset(num_shards=2)
    stream = source.map(lambda row: decoded.append(row["n"]) or row).shuffle(seed=1, buffer_size=50)
    running, resumed = shard(stream, 0), shard(stream, 0)
    samples = iter(running)
    assert len(list(itertools.islice(samples, 1530))) == 1530
    resumed.load_state_dict(running.state_dict())
    expected = next(samples)
    decoded.clear()
    assert next(iter(resumed)) == expected
    assert len(decoded) <= 100


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: shard(numbers(), 0, count=8), "has only 4 file"),
        (lambda: as_source(datasets.DatasetDict(train=tuning.table()), shuffle=True), "splits: train"),
    ],
)
def test_data_that_cannot_be_used_so_is_refused(data, message):
    with pytest.raises(StagewiseError, match=message):
        data()
