"""Cuts a variant's tree of stages into lines without a fork. Loggers and the report show each line as one run."""

from collections import defaultdict

from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Stage


def with_branches(stages: list[Stage], run: str) -> list[Stage]:
    """The stages of one variant, each with its line and with whether it is a leaf. Parents come first."""
    children = defaultdict(list)
    for stage in stages:
        children[stage.parent_name].append(stage)
    line_end: dict[str, Stage] = {}
    for stage in reversed(stages):
        following = children[stage.name]
        goes_on = len(following) == 1 and following[0].parent_step is None
        line_end[stage.name] = line_end[following[0].name] if goes_on else stage
    has_forks = len({end.name for end in line_end.values()}) > 1
    marked = []
    for stage in stages:
        end = line_end[stage.name]
        changes = {
            "run": run,
            "last": not children[stage.name],
            "curriculum": digest([run, stage.values, end.fingerprint]),
            "branch": end.name if has_forks else "",
        }
        marked.append(stage.model_copy(update=changes))
    return marked
