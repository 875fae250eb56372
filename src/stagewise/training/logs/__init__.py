"""Writes what a stage logs: metrics.csv, the user's loggers and the progress reports."""
