"""A stage's state: where it starts from, the parts that are saved, and the writing of checkpoints."""
