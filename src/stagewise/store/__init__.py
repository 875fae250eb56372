"""The results on disk: stage folders, their records, links, locks and atomic writes."""
