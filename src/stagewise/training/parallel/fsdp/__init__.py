"""`trainer.strategy: fsdp`: each process holds a share of the weights, the gradients and the optimizer's state."""
