"""Composes a project's Hydra configs for `${composed...}` references. Only hydra_main imports Hydra."""
