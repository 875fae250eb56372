"""Stagewise's own checkpoints: their schema, their files, and which of them are kept."""
