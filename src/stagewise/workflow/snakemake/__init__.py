"""The adapter to Snakemake. No other package imports it or uses its objects."""
