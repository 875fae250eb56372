"""Matches a source's tensors to a model's, and loads them."""
