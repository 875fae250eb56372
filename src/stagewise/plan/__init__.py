"""Turns settings into a plan: stages with their fingerprints, parents and resources."""
