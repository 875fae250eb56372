"""recipe.zip: all that is needed to compute a result again, apart from its data."""
