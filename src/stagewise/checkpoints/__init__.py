"""Find, read, match and write weights."""
