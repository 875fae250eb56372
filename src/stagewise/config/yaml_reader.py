"""Parses YAML into a tree of nodes, with size limits and without YAML 1.1's surprising scalars."""

import re
from pathlib import Path
from typing import Any

import webencodings
import yaml

from stagewise.config.tree import BASE, Node, is_composed
from stagewise.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 40
MAX_TEXT = 4_000_000

_WORDS: dict[str, Any] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **dict.fromkeys([".inf", "+.inf", ".Inf", ".INF"], float("inf")),
    **dict.fromkeys(["-.inf", "-.Inf", "-.INF"], float("-inf")),
    **dict.fromkeys([".nan", ".NaN", ".NAN"], float("nan")),
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 400
# Labels stay as they were typed: version 1.10 is not version 1.1.
_LABEL = re.compile(r"(stages\[\d+\]\.|tasks\.[^.]+\.)?(name|version|parent|shell)")
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGS = {_TAG_PREFIX + tag for tag in ("str", "int", "float", "bool", "null", "map", "seq")}
# `{T_max: ${steps}}` is invalid YAML, but people write it, so placeholders hide its braces from the parser.
_REFERENCE = re.compile(r"\$\{[^{}\n]*\}")
_HIDDEN = str.maketrans("{}[],", "\U000f0001\U000f0002\U000f0003\U000f0004\U000f0005")
_SHOWN = {hidden: shown for shown, hidden in _HIDDEN.items()}


def read_file(path: Path, shown_as: str) -> Node:
    """Parse a config file. Errors call it `shown_as`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(
            f"{shown_as} does not exist. Name a config with --configfile, or start a project with: stagewise init DIR"
        ) from None
    except OSError as error:
        raise ConfigError(f"{shown_as} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{shown_as} is larger than the limit of {MAX_BYTES // 1024} KiB. "
            "Keep data in a file of its own, and name that file in the config."
        )
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")  # a byte order mark may name UTF-16 instead
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{shown_as}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return read_text(text, shown_as)


def read_text(text: str, source: str, key: str = "") -> Node:
    """Parse one YAML document. `key` is its path, if it is only a part of a config."""
    text = _REFERENCE.sub(lambda match: match[0].translate(_HIDDEN), text)
    try:
        return _TreeBuilder(text, source).document(key)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, source, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{source}:{line}: this line holds a control character. Remove it, and save the file as UTF-8."
        ) from None


def _syntax_message(error: yaml.MarkedYAMLError, source: str, text: str) -> str:
    """Return the parser's error, with a remedy that fits the offending line."""
    lines = text.splitlines()
    index = error.problem_mark.line if error.problem_mark else 0
    context = ""
    if error.context_mark and error.context_mark.line != index:
        context = f" ({error.context} from line {error.context_mark.line + 1})"
    no_break_spaces = [number for number, line in enumerate(lines[: index + 1], 1) if "\u00a0" in line]
    if index < len(lines) and "\t" in lines[index]:
        remedy = "Use spaces, not tabs."
    elif no_break_spaces:
        remedy = f"Line {no_break_spaces[-1]} holds a no-break space, which YAML takes for text. Type a plain one."
    else:
        remedy = "Check the indentation and brackets; quote text that starts with * or holds a colon or #."
    return f"{source}:{index + 1}: this is not valid YAML: {error.problem}{context}. {remedy}"


def read_scalar(text: str) -> Any:
    """The value of unquoted text. Only true and false are booleans, and 1e-4 and 120_000 are numbers."""
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    return float(text) if _FLOAT.fullmatch(text) else text


class _TreeBuilder:
    """Builds nodes from the parser's events, so that limits apply before anything has grown large."""

    def __init__(self, text: str, source: str) -> None:
        self.events = yaml.parse(text, Loader=yaml.SafeLoader)
        self.source = source
        self.anchors: dict[str, Node] = {}
        self.values = 0
        self.characters = 0

    def document(self, key: str) -> Node:
        next(self.events)  # the stream's start
        if isinstance(next(self.events), yaml.StreamEndEvent):
            return Node(None, f"{self.source}:1", key)
        root = self.node(next(self.events), key, 0)
        next(self.events)  # the document's end
        if isinstance(event := next(self.events), yaml.DocumentStartEvent):
            raise ConfigError(f"{self.location(event)}: a second YAML document starts here. Remove the `---`.")
        return root

    def location(self, event: Any) -> str:
        if self.source.startswith("--"):  # an option on the command line has no lines
            return self.source
        return f"{self.source}:{event.start_mark.line + 1}"

    def node(self, event: Any, key: str, depth: int, location: str = "") -> Node:
        """The node that starts with `event`. A mapping's value is given the location of its key."""
        here = Node(None, location or self.location(event), key)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise here.error(
                    f"refers to *{event.anchor}, but no complete &{event.anchor} is defined above it. "
                    "Define the anchor first, or quote the text."
                )
            return here.with_value(self.expand(self.anchors[event.anchor], here, depth).value)
        self.count(here, depth, getattr(event, "value", None))
        if event.tag is not None and event.tag not in _TAGS:
            raise here.error(f"has the tag {event.tag}, which is not supported. Name objects with _target_.")
        if isinstance(event, yaml.ScalarEvent):
            node = here.with_value(self.scalar(event, key))
        elif isinstance(event, yaml.SequenceStartEvent):
            items: list[Node] = []
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                items.append(self.node(item, f"{key}[{len(items)}]", depth + 1))
            node = here.with_value(items)
        else:
            node = here.with_value(self.mapping(key, depth))
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def scalar(self, event: Any, key: str) -> Any:
        text = event.value.translate(_SHOWN)
        if event.tag == _TAG_PREFIX + "str" or (event.style and event.tag is None):
            return text
        value = read_scalar(text)
        if event.tag == _TAG_PREFIX + "float" and isinstance(value, int):
            return float(value)
        return text if value is not None and _LABEL.fullmatch(key) else value

    def mapping(self, key: str, depth: int) -> dict[Any, Node]:
        """The entries up to the mapping's end, with those that `<<` merges in."""
        written: dict[Any, Node] = {}
        inherited: dict[Any, Node] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            name = self.node(event, f"a key in {key or 'the config'}", depth + 1)
            if isinstance(name.value, dict | list):
                raise name.error("is a list or a mapping. Keys are plain words.")
            path = f"{key}.{name.value}" if key else str(name.value)
            value = self.node(next(self.events), path, depth + 1, name.location)
            is_merged_later = isinstance(value.value, str) and is_composed(value)
            if name.value == BASE and not is_merged_later:
                parts = value.value if isinstance(value.value, list) else [value]
                for part in parts:
                    if not isinstance(part.value, dict):
                        raise value.error("can only merge mappings, or one part of ${composed}.")
                    inherited = {**part.value, **inherited}
            elif name.value in written:
                raise value.error(f"is repeated; it first appears at {written[name.value].location}. Keep one of them.")
            else:
                written[name.value] = value
        return {**inherited, **written}

    def expand(self, node: Node, alias: Node, depth: int) -> Node:
        """Count everything that an alias expands to against the limits."""
        for path, inner in node.walk():
            self.count(alias, depth + len(path), inner.value)
        return node

    def count(self, node: Node, depth: int, value: Any) -> None:
        """Count one value against the limits."""
        self.values += 1
        self.characters += len(value) if isinstance(value, str) else 0
        if depth > MAX_DEPTH:
            raise ConfigError(f"{node.location}: the config is nested deeper than the limit of {MAX_DEPTH} levels.")
        if self.values > MAX_VALUES or self.characters > MAX_TEXT:
            raise node.error(
                f"takes the config past the limit of {MAX_VALUES:,} keys and values or {MAX_TEXT:,} "
                "characters, with aliases expanded. Keep data in a file of its own."
            )
