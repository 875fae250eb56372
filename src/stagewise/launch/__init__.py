"""Starts and supervises a stage's processes. Only worker_main imports torch."""
