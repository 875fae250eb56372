# Fine-tunes DistilGPT2 on Python's help text: the last blocks first, then all of it with a longer context.
name: gpt2

model:
  _target_: transformers.GPT2LMHeadModel      # it computes its own loss, so there is no `loss` section
  config: {_target_: transformers.GPT2Config, n_layer: 6}
init: hf://distilbert/distilgpt2
data:
  _target_: text.HelpText
  tokenizer: distilbert/distilgpt2
  context: 64
  splits: {validation: {context: 128}, test: {context: 128}}
loader: {batch_size: 4}

metrics: {perplexity: text.Perplexity}
optimizer:
  _target_: torch.optim.AdamW
  lr: 3e-4
  fused: true
  groups: [{keys: ["*.bias", "*.ln_*"], weight_decay: 0}]
warmup_steps: 5

trainer: {gradient_clip_val: 1.0, log_every_steps: 2}
resources: {threads: 2, mem_mb: 8000}

stages:
  - name: original
    steps: 0
  - name: top
    steps: 50
    trainable: ["transformer.h.[45].*", "transformer.ln_f.*"]
  - name: whole
    steps: 40
    trainable: null
    data: {context: 128}
    optimizer: {lr: 1e-4}
    scheduler: {_target_: stagewise.WarmupStableDecay, warmup: 0.1, decay: 0.5}
