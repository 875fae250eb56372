"""Validate, test, gate, predict and export."""
