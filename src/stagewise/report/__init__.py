"""What a run has come to: its status, its DAG, its summary and its report. Nothing here imports torch."""
