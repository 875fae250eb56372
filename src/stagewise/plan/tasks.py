"""A task in the plan."""

from typing import Any, Self

from stagewise.config.schema.settings import TaskSettings
from stagewise.nested import tree_map
from stagewise.plan.results import Result, UsedResult

OUT = "out"
"""The output folder of a task's first attempt, within the task's result folder."""
FILES = "files"
"""A link to that folder, which exists only once the task has succeeded. All readers go through it."""
MARKER = "task.json"
"""The output of a task's rule, which holds its metrics."""


class Task(Result):
    """A function or shell command that writes files into a folder."""

    KIND = "Task"

    settings: TaskSettings
    command: list[str] = []  # `shell` split at its references: literal text and resolved values alternate
    uses: list[UsedResult] = []
    debug: bool = False
    is_local: bool = False  # whether it runs on the submitting machine

    @property
    def built_on(self) -> list[str]:
        return list(dict.fromkeys(used.fingerprint for used in self.uses))

    @property
    def writer(self) -> str:
        return self.name

    def writing_to(self, planned: str, folder: str) -> Self:
        """Return the task with its ${out} changed from `planned` to `folder`."""

        def moved(value: Any) -> Any:
            return tree_map(lambda text: text.replace(planned, folder) if isinstance(text, str) else text, value)

        settings = TaskSettings.model_validate(moved(self.settings.model_dump()))
        return self.model_copy(update={"settings": settings, "command": moved(self.command)})
