"""Restores a trained stage, to evaluate it, predict with it or export it."""
