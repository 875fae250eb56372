"""Datasets to a resumable stream of batches."""
