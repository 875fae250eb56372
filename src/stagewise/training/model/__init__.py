"""Builds the module that a stage trains, and sets its first weights and modes."""
