"""The shared Lightning module, hand-off, checkpointing and launch."""
