# yaml-language-server: $schema=../../../config/schema.json
# Trains a small language model on prose and code, once with a fixed mixture and once with one that shifts to code.
name: curriculum

model:
  _target_: transformers.LlamaForCausalLM
  config:
    _target_: transformers.LlamaConfig
    vocab_size: 256
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 2
    num_attention_heads: 3
data:
  _target_: stagewise.Mix
  datasets:
    prose: {_target_: sources.prose}
    code: {_target_: sources.code}
  weights: {prose: 1, code: 1}
  splits: {test: null}
loader:
  batch_size: 16
  micro_batch_size: 4
  collate: {_target_: transformers.DataCollatorWithFlattening}   # packs documents, and keeps them apart

optimizer: {_target_: torch.optim.AdamW, lr: 4e-3, fused: true}
scheduler: {_target_: stagewise.WarmupStableDecay, warmup: 0.02, decay: 0.3}
trainer: {gradient_clip_val: 1.0, log_every_steps: 10}
ramps:
  loader.batch_size: {0: 8, 200: 16}
evaluations:
  prose: {split: validation, data: {_target_: sources.prose}}
  code: {split: validation, data: {_target_: sources.code}}

sweep: {seed: [0, 1]}
stages:
  - {name: fixed, tokens: 1.5e6}
  - name: shifting
    parent: none
    tokens: 1.5e6
    ramps:
      data.weights.prose: {100: 0.9, 880: 0.1}
      data.weights.code: {100: 0.1, 880: 0.9}
