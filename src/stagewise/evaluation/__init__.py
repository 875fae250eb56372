"""Validate and test."""
