"""Loads the batches, from datasets with an index or from streams, with or without workers."""
