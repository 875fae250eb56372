"""Continues a prompt with the original and the fine-tuned model. It needs nothing from Stagewise."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
prompt = tokenizer(" ".join(sys.argv[1:]) or "When an exception is raised,", return_tensors="pt")
for stage in ("original", "whole"):
    model = AutoModelForCausalLM.from_pretrained(f"results/gpt2/{stage}/huggingface")
    tokens = model.generate(**prompt, max_new_tokens=30, no_repeat_ngram_size=3, pad_token_id=tokenizer.eos_token_id)
    print(f"{stage}: {' '.join(tokenizer.decode(tokens[0], skip_special_tokens=True).split())}")
