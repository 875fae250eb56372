"""Trains a stage with a range of nodes or of time, in a group of Slurm jobs. docs/design/elastic.md explains it."""
