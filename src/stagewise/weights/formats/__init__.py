"""Reads and writes the file formats that hold weights."""
