"""Starts file watching in each Python that a job starts. That Python may not have Stagewise installed."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType


def _load(spec: "importlib.machinery.ModuleSpec | None") -> ModuleType:
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_here = Path(__file__).parent
sys.path[:] = [folder for folder in sys.path if Path(folder) != _here]
if _hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    _load(_hidden)
if "STAGEWISE_WATCH" in os.environ and hasattr(sys, "orig_argv"):  # Python 3.10 or later
    _name = "stagewise.provenance.watching"
    _load(importlib.util.spec_from_file_location(_name, _here.with_name("watching.py"))).watch_this_program()
