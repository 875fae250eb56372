_target_: pytorch_lightning.Trainer
default_root_dir: ${paths.output_dir}
accelerator: cpu
devices: 1
max_epochs: 10
check_val_every_n_epoch: 1
gradient_clip_val: 1.0
log_every_n_steps: 16
