"""Runs stages outside Snakemake: in the caller's own process, or as trials of the promises."""
