_target_: spirals.models.Classifier
classes: ${data.arms}

net:
  _target_: spirals.models.Perceptron
  width: 64
  inner_width: ${times:${.width},2}
  classes: ${..classes}
  dropout: 0.05

optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.01
