"""The processes that train a stage together, and how they share the model."""
