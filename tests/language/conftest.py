"""These tests need the extra `language`, and so are slow ones."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("peft") else ["*.py"]
