"""`trainer.strategy: fsdp`: each process holds a shard of the weights, the gradients and the optimizer's state."""
