"""The config that these tests start from, and what they compare models by."""

import torch
import transformers

import tuning
from harness import STORE, config, plan, run_all

LORA = {"_target_": "peft.LoraConfig", **tuning.LORA}
LANGUAGE = config(
    model={"_target_": "tuning.llama"},
    data={"_target_": "tuning.table", "splits": {"test": None}},
    loader={"batch_size": 4, "collate": {"_target_": "tuning.padding"}},
    loss=None,
    stages=[{"name": "a", "steps": 6}],
)
BATCH = tuning.padding()(list(tuning.rows()))


def language(*stages, **sections):
    return config(LANGUAGE, **({"stages": list(stages)} if stages else {}), **sections)


def folders(settings):
    """Run everything. Returns the stages' folders."""
    run_all(settings)
    return [STORE.folder(stage.fingerprint) for stage in plan(settings).stages]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=BATCH["input_ids"], attention_mask=BATCH["attention_mask"]).logits


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_same_answers(first, second):
    torch.testing.assert_close(logits(first), logits(second), atol=2e-5, rtol=1e-4)
