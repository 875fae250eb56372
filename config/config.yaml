# yaml-language-server: $schema=schema.json
# The demo: a byte-level language model on Python's help text, in three stages of growing context.
name: demo
seed: 0

model:
  _target_: examples.demo.transformer.ByteTransformer
  width: 96
  layers: 2
  heads: 4
data:
  _target_: examples.demo.text.HelpText
  context: 16
loader: {batch_size: 64}

loss: {_target_: torch.nn.CrossEntropyLoss}
metrics:
  accuracy: {_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 256}
optimizer: {_target_: torch.optim.AdamW, lr: 5e-3}

trainer: {gradient_clip_val: 1.0, log_every_steps: 25}
checkpoint: {every_steps: 100}
validation: {every_steps: 100, limit_batches: 4}
resources: {threads: 2}

stages:
  - name: short
    steps: 200
  - name: medium
    steps: 150
    data: {context: 48}
    loader: {batch_size: 24}
  - name: long
    steps: 150
    data: {context: 128}
    loader: {batch_size: 10}
    scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: "${steps}"}
