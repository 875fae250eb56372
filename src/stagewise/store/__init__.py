"""Result folders, links, locks and atomic writes."""
