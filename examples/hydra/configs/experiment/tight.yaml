# @package _global_

data:
  turns: 2.0

trainer:
  max_epochs: 20
