"""Monkey patches of other libraries. Subclasses of Lightning's classes are in training/lightning."""
