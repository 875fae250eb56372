"""Checks that run wherever Stagewise does something that a plain training loop does not."""
