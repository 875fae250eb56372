"""Finds, compares, saves and restores the state that the user's code keeps outside state dicts.

`owners` finds the objects that hold it. A `Snapshot` is a copy in memory; an `AttributeTracker` is for checkpoints.
"""
