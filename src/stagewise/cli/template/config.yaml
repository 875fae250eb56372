# yaml-language-server: $schema=schema.json
# Train with:     snakemake --cores 2
# On a cluster:   snakemake --profile slurm     (first set your partition in slurm/config.yaml)
# See the plan:   snakemake -n

name: shapes                      # results go to results/shapes/<stage>/
seed: 0

# _target_ names a class or function; the other keys are its arguments.
# Modules are imported from this folder.
model:
  _target_: models.ConvNet        # any nn.Module, or a LightningModule
  width: 16
data:
  _target_: shapes.Shapes         # built once for each split: Shapes(split="training", size=12)
  size: 12

loader: {batch_size: 64}          # for all processes together; micro_batch_size splits it up
loss: {_target_: torch.nn.CrossEntropyLoss}
metrics:
  accuracy: {_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 3}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-2}

trainer: {log_every_steps: 10}    # a row in metrics.csv
validation: {every_steps: 50}     # during training; each stage is also validated at its end
checkpoint: {every_steps: 50}     # an interrupted stage resumes from the latest one
resources: {threads: 1}           # for example {gpus: 2, threads: 8, mem_mb: 32000, runtime: 4h}

# Each stage continues the one before, and may override anything above.
# Later stages inherit its overrides.
stages:
  - name: small
    steps: 100
  - name: large
    steps: 100
    data: {size: 20}
    optimizer: {lr: 3e-3}
