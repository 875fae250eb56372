"""Attributes of other libraries that Stagewise replaces. Its subclasses of Lightning's are in training/lightning."""
