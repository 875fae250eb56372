# yaml-language-server: $schema=../../../config/schema.json
name: spirals
compose: {folder: configs, name: train, imports: [train]}   # train.py registers the resolver `times`
seed: ${composed.seed}
model: ${composed.model}
data: ${composed.data}
untracked: [data.num_workers, data.pin_memory]
trainer:
  gradient_clip_val: ${composed.trainer.gradient_clip_val}
  log_every_steps: ${composed.trainer.log_every_n_steps}
validation: {every_epochs: 1}
checkpoint: {every_epochs: 2}

stages:
  - name: loose
    epochs: ${composed.trainer.max_epochs}
  - name: tight
    epochs: ${composed.trainer.max_epochs}
    compose: {overrides: [experiment=tight]}
  - name: cool
    epochs: 5
    compose: {overrides: [model.optimizer.lr=1e-3]}
