"""Has Hydra compose a project's config tree, for `${composed...}` to refer to. Only hydra_main imports Hydra."""
