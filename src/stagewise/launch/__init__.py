"""Starts and supervises a stage's processes. Only a worker imports torch."""
