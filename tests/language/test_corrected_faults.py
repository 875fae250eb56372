"""A result that can be seen to rest on a fault of an earlier release is outdated, and any other stands."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import tuning
from editing import plain_run
from harness import STORE, command, plan, run_all, stop_at
from language_harness import LORA, language
from stagewise import StagewiseError
from stagewise.launch import training_job
from stagewise.store import outputs
from stagewise.training.lightning import stage_trainer
from stagewise.training.model import freezing, shared_module

pytestmark = pytest.mark.slow

PERPLEXITY = {"perplexity": {"_target_": "torchmetrics.text.Perplexity", "ignore_index": -100}}
DOCUMENTS = {"data": {"_target_": "tuning.documents", "splits": {"test": None}}}
FLATTENING = {"_target_": "transformers.DataCollatorWithFlattening"}


def pretrained(dtype=torch.float32, dropout=0.0, **sections):
    tuning.llama(attention_dropout=dropout).to(dtype).save_pretrained("base")
    model = {"_target_": "transformers.AutoModelForCausalLM.from_pretrained", "_args_": ["./base"]}
    callbacks = sections.pop("callbacks", None)
    return language({"name": "a", "steps": 2}, model=model, callbacks=callbacks, ask_after_minutes=0, **sections)


@contextmanager
def earlier_release():
    with pytest.MonkeyPatch.context() as patch:
        for module in (training_job, outputs):
            patch.setattr(module, "REVISION", 1)
        patch.setattr(freezing, "widen", lambda model: None)
        patch.setattr(stage_trainer, "narrow_weights", lambda model: {})
        patch.setattr(freezing, "train_pretrained_parts", lambda *arguments: None)
        patch.setattr(shared_module, "predicts_next_label", lambda *arguments: False)
        yield
    for log in Path("results/_store").glob("*/train.log"):  # which would hold that release's warning
        log.unlink()


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"dtype": torch.bfloat16}, 'Stage "a" is outdated: an earlier release trained its weights in 16 bits'),
        ({"dropout": 0.1}, "trained it in eval mode"),
        ({"trainer": {"precision": "bf16-true"}}, "rounded its rotary frequencies"),
        ({**DOCUMENTS, "loader": {"collate": FLATTENING}}, "left the cache on"),
        ({**DOCUMENTS, "loader": {"collate": {"_target_": "tuning.packing"}}}, "left the cache on"),
        ({"metrics": PERPLEXITY}, "validate_a is outdated: an earlier release did not shift"),
        ({"metrics": PERPLEXITY, "select": "best", "score": {"val_perplexity": "min"}}, 'Stage "a" .* did not shift'),
        ({}, None),
        ({"dtype": torch.bfloat16, "adapter": LORA}, None),
        ({"dropout": 0.1, "modes": {"trainable": "eval"}, "metrics": {"own": "tuning.entropy_of_next"}}, None),
    ],
)
def test_a_result_is_outdated_only_where_a_fault_shows_and_can_be_computed_again(sections, cause):
    settings = pretrained(**sections)
    with earlier_release():
        run_all(settings)
    if cause:
        with pytest.raises(StagewiseError, match=cause):
            plain_run(settings)
        command("redo")
        assert ("train_a" in plain_run(settings)) == ("validate_a" not in cause)
    assert plain_run(settings) == []


def test_an_unfinished_stage_goes_on_only_if_it_is_kept():
    settings = pretrained(torch.bfloat16, callbacks=["toys.Saboteur"], trainer={"precision": "bf16-mixed"})
    with earlier_release():
        folder = stop_at(settings, 1)
    for step in folder.traced_steps():  # which that release did not record
        folder.trace_at(step).unlink()
    with pytest.raises(StagewiseError, match="trained its weights in 16 bits"):
        plain_run(settings)
    command("keep")
    assert "train_a" in plain_run(settings)
    assert STORE.folder(plan(settings).stages[0].fingerprint) == folder
    assert plain_run(settings) == []


def test_a_kept_evaluation_stands_also_without_a_record():
    with earlier_release():
        run_all(settings := pretrained(metrics=PERPLEXITY))
    (record,) = Path("results/_store").rglob(".validation.json.record")
    record.unlink()
    before = json.loads(Path("results/toy/a/validation.json").read_text())
    assert "did not shift" in command("keep", "validate_a")
    assert plain_run(settings) == []
    assert json.loads(Path("results/toy/a/validation.json").read_text()) == before
