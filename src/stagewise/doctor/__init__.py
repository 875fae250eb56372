"""`stagewise doctor`: tests a cluster with one short job that requests the same resources as a stage."""
