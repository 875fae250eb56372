"""Turns the user's datasets into batches that are addressed by step."""
