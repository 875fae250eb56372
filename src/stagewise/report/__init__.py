"""A run's status, DAG, summary and HTML report. Nothing here imports torch."""
