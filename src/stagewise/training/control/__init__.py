"""Decides between two steps whether to validate, save, stop or continue."""
