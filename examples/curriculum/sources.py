"""Two sources of real text that come with Python: the prose of its help, and the code of its standard library."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

LONGEST = 160  # bytes of a document
_HELD_OUT = 300  # documents of each source


def _documents(paragraphs: list[str], split: str) -> list[dict[str, list[int]]]:
    """A token is a byte. Neighbouring paragraphs stay in one split, as they resemble each other."""
    distinct = [text.encode()[:LONGEST] for text in dict.fromkeys(paragraphs) if len(text) >= 60]
    own = [text for number, text in enumerate(distinct) if (number // 20 % 8 == 3) == (split != "training")]
    if split != "training":
        own = own[:: max(1, len(own) // _HELD_OUT)][:_HELD_OUT]
    return [{"input_ids": list(text)} for text in own]


def prose(split: str) -> list[dict[str, list[int]]]:
    parts = [part for name in sorted(topics) for part in topics[name].split("\n\n") if not part.startswith("   ")]
    return _documents([sentence for part in parts for sentence in " ".join(part.split()).split(". ")], split)


def code(split: str) -> list[dict[str, list[int]]]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    parts = [part for file in files for part in file.read_text(encoding="utf-8").split("\n\n")]
    return _documents([part for part in parts if " = " in part and '"""' not in part and "# " not in part], split)
