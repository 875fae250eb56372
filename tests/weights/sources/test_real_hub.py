"""These download from the Hugging Face Hub."""

import pytest
import torch

from harness import config, plan, run_job, train

pytestmark = pytest.mark.slow


def test_gpt2_loads_with_no_hint_and_comes_out_as_a_folder_for_from_pretrained(caplog):
    from transformers import AutoModelForCausalLM

    described = {"_target_": "transformers.AutoConfig.from_pretrained", "_args_": ["openai-community/gpt2"]}
    chosen = config(
        model={"_target_": "transformers.GPT2LMHeadModel", "config": described},
        init="hf://openai-community/gpt2",
        optimizer=None,
        stages=[{"name": "a", "steps": 0}],
    )
    folder = train(chosen)
    assert '"" as "transformer."' in caplog.text
    run_job("convert", plan(chosen).stages[0])
    ours, theirs = map(AutoModelForCausalLM.from_pretrained, (folder.hugging_face, "openai-community/gpt2"))
    tokens = torch.tensor([[15496, 995, 11, 428, 318]])
    assert torch.equal(ours(tokens).logits, theirs(tokens).logits)
    assert ours.lm_head.weight is ours.transformer.wte.weight
