"""Trains one stage in one of its processes. Start reading at runner.py."""
