import json
import re

import pytest
import torch

from harness import STORE, command, config, launch, plan, rows, train, train_through
from stagewise.report.page import write_report
from stagewise.training.state.token_counter import tokens_in

SENTENCES = config(
    model="shards.Bag",
    data="shards.Sentences",
    loss=None,
    loader={"batch_size": 10, "micro_batch_size": 5, "shuffle": False},
    trainer={"log_every_steps": 2, "gradient_clip_val": 1},
    stages=[{"name": "a", "steps": 3}, {"name": "b", "steps": 5}],
)
IN_A_STEP = 2 * (1 + 2 + 3 + 4 + 5)


def test_tokens_are_counted_through_restarts_and_stages_and_the_norm_is_taken_before_clipping():
    folder = train_through(SENTENCES, "on_train_batch_start 4 SIGTERM")
    found = [(row["step"], row["tokens"], row["grad_norm"]) for row in rows(folder.path)]
    assert found == [(step, step * IN_A_STEP, 5) for step in (4, 6, 8)]


@pytest.mark.slow
def test_the_log_the_status_and_the_report_show_them():
    settings = {**SENTENCES, "stages": [{"name": "a", "steps": 5}]}
    folder = launch(settings)
    line = r"step 5/5 .* grad_norm 5  150 tokens  .* steps/s  [\d,]+ tokens/s  peak [\d,]+ MB"
    assert re.search(line, folder.train_log.read_text())
    (status,) = json.loads(command("status", "--json"))["stages"]
    assert status["tokens_per_second"] == status["speed"] * IN_A_STEP
    assert 100 < status["peak_memory_mb"] < 10_000
    write_report(STORE, plan(settings))
    for text in (command("status"), (STORE.root / "toy/report.html").read_text()):
        assert re.search(r"150 seen.* a second.*grad_norm 5.*peak [\d,]+ MB", text, re.DOTALL)


def test_other_stages_keep_their_columns():
    assert rows(train(config()).path)[0].keys() == {"step", "lr", "loss", "epoch"}


def test_all_sequences_of_a_batch_count():
    ids, mask = torch.zeros(2, 4), torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]])
    assert tokens_in(({"chosen_input_ids": ids, "chosen_attention_mask": mask, "rejected_input_ids": ids}, ids)) == 11
    assert tokens_in((ids, ids)) is None
