"""Stagewise beside what users would use instead. Run: make bench, or make bench ONLY=steps."""
