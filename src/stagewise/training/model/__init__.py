"""Builds the module that a stage trains, and sets its initial weights and modes."""
