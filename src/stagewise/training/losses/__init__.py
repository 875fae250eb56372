"""The shared module's losses and metrics, and how those of micro-batches combine into the batch's."""
