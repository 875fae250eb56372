"""Reads a YAML config and validates each stage's settings."""
