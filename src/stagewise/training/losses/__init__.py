"""The shared module's losses and metrics, and how those of micro-batches join into the batch's."""
