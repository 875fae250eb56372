"""`stagewise doctor`: one short job of a stage's shape, whose processes try what training will need of a site."""
