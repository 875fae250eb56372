"""Loads batches from indexed datasets or streams, with or without workers."""
