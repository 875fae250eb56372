"""The rules `convert` and `export`."""

from stagewise.weights.conversion import convert_stage, export_stage

__all__ = ["convert_stage", "export_stage"]
