"""Finds the files behind a path, a URL, a Hub repository or an earlier stage."""
