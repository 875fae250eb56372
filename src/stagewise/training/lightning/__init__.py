"""The adapter to Lightning. No other package uses its private names or its loops."""
