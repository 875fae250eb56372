import json
from contextlib import suppress
from pathlib import Path

import pytest

from harness import OWN, config, evaluate, rows, stop_at, train, train_through

STAGES = [{"name": "a", "steps": 6}, {"name": "b", "steps": 6, "optimizer": {"lr": 0.02}}]


def scalars(tag, run="tensorboard"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"results/toy/_loggers/{run}").Reload()
    return [(event.step, pytest.approx(event.value)) for event in events.Scalars(tag)]


def test_any_logger_gets_each_step_once_also_of_a_stage_that_another_run_trained():
    train(config(stages=STAGES[:1]))
    stop_at(chosen := config(stages=STAGES, loggers=["gadgets.Diary"]), 8)
    train(chosen)
    assert Path("diary").read_text().split() == [str(step) for step in range(1, 13)]


def test_a_module_may_use_its_logger_when_there_is_none(caplog):
    evaluate(config(OWN, model={**OWN["model"], "_target_": "gadgets.Chatty"}))
    assert "`loggers` names none" in caplog.text


@pytest.mark.slow
def test_tensorboard_shows_one_run_across_stages_and_a_kill():
    train_through(
        config(stages=STAGES, loggers="tensorboard", checkpoint={"every_steps": 4}), "on_train_batch_start 11 crash"
    )
    for tag in ("loss", "lr"):
        assert scalars(tag) == [(row["step"], row[tag]) for stage in "ab" for row in rows(f"results/toy/{stage}")]


@pytest.mark.slow
def test_a_modules_experiment_is_the_real_writer():
    chatty = {**OWN["model"], "_target_": "gadgets.Chatty"}
    evaluate(config(OWN, model=chatty, loggers="tensorboard", validation={"every_steps": 6}))
    assert scalars("own") == [(6, 1), (12, 1)]


@pytest.mark.slow
def test_wandb_gets_one_run_with_its_config(monkeypatch, project):
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline", "HOME": str(project)}.items():
        monkeypatch.setenv(name, value)
    stop_at(chosen := config(stages=STAGES, loggers="wandb"), 8)
    train(chosen)
    files, records = sorted(Path("results/toy/_loggers/wandb").glob("offline-run-*/*.wandb")), []
    assert len({file.name for file in files}) == 1
    for data in (file.read_bytes()[7:] for file in files):  # a header, then records that each say their length
        while data:
            length = int.from_bytes(data[4:6], "little")
            records.append(Record.FromString(data[7 : 7 + length]))
            data = data[7 + length :]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.history.item
    ]
    assert [(row["trainer/global_step"], row["lr"]) for row in history] == [
        (n, 0.01 if n <= 6 else 0.02) for n in range(1, 13)
    ]
    assert {"a", "b"} <= {update.key for record in records for update in record.config.update}


@pytest.mark.parametrize(
    ("trouble", "status"),
    [("", "success"), ("on_train_batch_start 3 SIGTERM", "finished"), ("on_train_batch_start 3 bug", "failed")],
)
def test_a_logger_is_told_how_the_job_ended(trouble, status):
    Path("trouble").write_text(trouble)
    with suppress(ValueError):
        train(config(loggers=["gadgets.Diary"]))
    assert Path("status").read_text() == status


@pytest.mark.slow
def test_each_branch_is_a_run_of_its_own_that_starts_with_its_parents_curve():
    branches = [{"name": "b", "steps": 2}, {"name": "c", "parent": "a@4", "steps": 3, "optimizer": {"lr": 0.1}}]
    train(config(stages=[STAGES[0], *branches], loggers="tensorboard"))
    a, b, c = ([(row["step"], row["loss"]) for row in rows(f"results/toy/{stage}")] for stage in "abc")
    assert [scalars("loss", f"{branch}/tensorboard") for branch in "abc"] == [a, a + b, a[:4] + c]
