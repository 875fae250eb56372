"""The stages in the order of their tree, each with the lines that draw its place in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagewise.plan.stages import Stage


class TreeRow(NamedTuple):
    """One stage in a table."""

    stage: Stage
    lines: str  # to stand before its name, such as "│  └─ "
    lines_below: str  # for the further lines of a tall row

    @property
    def origin(self) -> str:
        """What follows its name."""
        return "" if self.stage.parent_step is None else f" from step {self.stage.parent_step:,}"


def tree_rows(stages: Sequence[Stage]) -> list[TreeRow]:
    """Only a fork indents, so a line of stages is a plain list."""
    children = defaultdict(list)
    for stage in stages:
        children[stage.variant, stage.parent_name].append(stage)

    def rows(stage: Stage, lines: str, indent: str) -> Iterator[TreeRow]:
        following = children[stage.variant, stage.name]
        forks = bool(following) and following[0].branch != stage.branch
        yield TreeRow(stage, lines, indent + "│" if forks else indent)
        for child in following:
            if not forks:
                yield from rows(child, indent, indent)
            elif child is following[-1]:
                yield from rows(child, f"{indent}└─ ", f"{indent}   ")
            else:
                yield from rows(child, f"{indent}├─ ", f"{indent}│  ")

    return [row for stage in stages if stage.parent_name is None for row in rows(stage, "", "")]
