# yaml-language-server: $schema=../../../config/schema.json
# How the loss falls with the length of training, from one base run and three short cool-downs.
name: scaling

tasks:
  text:
    run: {_target_: prepare.collect_source, validation_bytes: 200_000}
  law:
    run:
      _target_: law.fit_and_draw
      cooled:
        - ${result:short}/validation.json
        - ${result:medium}/validation.json
        - ${result:long}/validation.json
      constant:
        - ${result:base}/evaluation-constant-800.json
        - ${result:base}/evaluation-constant-1600.json
        - ${result:base}/evaluation-constant-3200.json

vars: {context: 64}

model: {_target_: language.ByteModel, width: 64, layers: 2, context: "${vars.context}"}
data:
  _target_: language.Windows
  folder: ${result:text}
  context: ${vars.context}
  splits: {test: null}
loader: {batch_size: 16}
loss: torch.nn.CrossEntropyLoss
optimizer: {_target_: torch.optim.AdamW, lr: 5e-3}
warmup_steps: 100
trainer: {gradient_clip_val: 1, log_every_steps: 20}
validation: {every_steps: 100, limit_batches: 8, batch_size: 64}

stages:
  - name: base
    steps: 3200
    evaluations:
      constant: {split: validation, at: [800, 1600, 3200]}
  # Each cool-down is the last fifth of a run of 1,000, 2,000 or 4,000 steps.
  - name: short
    parent: base@800
    steps: 200
    scheduler: &cool_down
      _target_: torch.optim.lr_scheduler.LinearLR
      start_factor: 1
      end_factor: 0
      total_iters: ${steps}
  - {name: medium, parent: base@1600, steps: 400, scheduler: *cool_down}
  - {name: long, parent: base@3200, steps: 800, scheduler: *cool_down}
