"""Finds, reads, loads and converts weights from any source, without running code from it."""
