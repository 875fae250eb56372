# Fashion-MNIST with progressive resizing.
name: fashion-mnist

model: {_target_: models.ConvNet, width: 24}
data:
  _target_: images.FashionMnist
  folder: /usr/share/datasets/fashion-mnist   # from Debian's dataset-fashion-mnist
  size: 12
  flip: true
  splits: {validation: {flip: false}, test: {flip: false}}
holdout: {validation: 0.08}
loader: {batch_size: 128}

batch_transforms: [{_target_: stagewise.Mixup, alpha: 0.1}]
loss: torch.nn.CrossEntropyLoss
metrics:
  accuracy: {_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 10}
score: {accuracy: max}
optimizer: {_target_: torch.optim.AdamW, lr: 3e-3, weight_decay: 0.05}
warmup_steps: 100

trainer: {log_every_steps: 20}
validation: {every_epochs: 0.5, batch_size: 400}
test: {batch_size: 400}
resources: {threads: 2}

stages:
  - name: small
    epochs: 1
    require: {accuracy: ">= 0.75"}
  - name: medium
    epochs: 2
    data: {size: 20}
  - name: full
    epochs: 3
    data: {size: 28}
    scheduler: {_target_: stagewise.WarmupStableDecay, warmup: 0, decay: 0.8}
    select: best
    export: {onnx: true, optimize: true}
