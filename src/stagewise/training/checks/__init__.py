"""A stage's checks of its own promises. Each compares, at a point where Stagewise departs from a plain loop."""
