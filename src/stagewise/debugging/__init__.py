"""Runs stages outside Snakemake: in the caller's process, or as the short trials of `stagewise verify`."""
