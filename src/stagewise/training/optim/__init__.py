"""Optimizers, schedules and the moving average, and their hand-off between stages."""
