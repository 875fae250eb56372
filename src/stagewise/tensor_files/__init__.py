"""Reads tensors from the files of PyTorch and safetensors, without running code. Only `reading` imports torch."""
