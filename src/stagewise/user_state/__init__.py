"""State that the user's code keeps outside state dicts: finds it, compares it, saves it and puts it back.

`owners` finds the objects that hold it. A `Snapshot` is a copy in memory; an `AttributeTracker` is for checkpoints.
"""
