"""Instruction tuning, preference tuning and reinforcement learning for causal language models."""
