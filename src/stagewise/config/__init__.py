"""Reads a YAML file, and gives each stage its checked settings."""
