"""Brings a trained stage back, to measure it, predict with it or export it."""
