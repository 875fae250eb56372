model_checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  dirpath: ${paths.output_dir}/checkpoints
  monitor: val/accuracy
  mode: max

learning_rate:
  _target_: pytorch_lightning.callbacks.LearningRateMonitor
