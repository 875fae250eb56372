"""Turns the command line's targets into rules: names of groups, and paths such as results/<name>/<stage>/test.json.

Such a path is a link, not a rule's output. On the command line it is replaced with the rule that writes the file.
A user's own rule gets a separate link, which the rule `link_result_file` makes.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from stagewise.config.choosing import BEST
from stagewise.config.names import safe_name
from stagewise.errors import StagewiseError, did_you_mean, some_of
from stagewise.jobs.choice_graph import ChoiceNode
from stagewise.jobs.graph import Job
from stagewise.jobs.kinds import KINDS, TASK_KINDS
from stagewise.plan.choices import BEST_RULE
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Plan, Stage
from stagewise.plan.tasks import Task
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.store.links import REPORT_FILES
from stagewise.store.task_folders import TaskFolder

# What a job writes into a stage's folder beside its output.
_SIDE_FILES = {
    "train": (
        "attempts",
        "blocks.json",
        "checkpoints",
        "config.yaml",
        "init.json",
        "metrics.csv",
        "probe.pt",
        "stage.json",
        "train.log",
    ),
    "convert": ("adapter", "huggingface"),
}


class ResultFiles:
    """The files of a plan's stages and tasks, by their paths within results/<name>/."""

    def __init__(
        self, store: Store, plan: Plan, jobs: list[Job], choices: Mapping[str, ChoiceNode], scratch: Path
    ) -> None:
        self.store = store
        self.plan = plan
        self.jobs = jobs
        self.choices = choices
        self.stamps = scratch / "inputs"
        self.links = store.root / plan.name / "_inputs"

    @functools.cached_property
    def _jobs_by_key(self) -> dict[str, list[Job]]:
        found = defaultdict(list)
        for job in self.jobs:
            for key in job.keys:
                found[key].append(job)
        if best := self.plan.choice(BEST_RULE):
            found.update({f"{BEST}/{name}": found[key] for name, key in best.given.get("keys", {}).items()})
        return dict(found)

    def _choices_behind(self, path: Path) -> list[ChoiceNode]:
        """Return the choice of the best variant for a path in best/, or the places that may yet make this path."""
        if path.parts[:1] == (BEST,) and BEST_RULE in self.choices:
            return [self.choices[BEST_RULE]]
        if self._split(path):
            return []
        name = path.parts[1:2] if "=" in "".join(path.parts[:1]) else path.parts[:1]
        return [self.choices[place.rule] for place in self.plan.places if (place.name,) == name]

    def rules_named(self, name: str, groups: Mapping[str, Sequence[str]]) -> list[str]:
        """Return the rules and places that a name on the command line stands for. `groups` is from `rule_groups`."""
        if self.plan.chooses and name not in self.choices:
            name = re.sub(r"_place_\d+$", "", name)  # it has been filled
        kind, _, rest = name.partition("_")
        spec = KINDS.get(kind) or TASK_KINDS.get(kind)
        places = [
            place.rule
            for place in (self.plan.places if spec else ())
            if place.name
            and (rest.endswith(f"_{place.name}") if spec and spec.argument_names_rule else rest == place.name)
        ]
        return [*groups.get(name, ()), *places] or [name]

    def _split(self, path: Path) -> tuple[str, Path] | None:
        """The key of the stage or task that the path starts with, and the rest."""
        for length in (1, 2):  # a variant's name may come first
            key = "/".join(path.parts[:length])
            if key in self._jobs_by_key:
                return key, Path(*path.parts[length:])
        return None

    def _job_that_writes(self, key: str, file: Path) -> Job | None:
        for job in self._jobs_by_key[key]:
            if isinstance(job.owner, Task) and job.spec.makes_result:
                return job
            is_in_folder = not (job.spec.prepares_training or job.spec.holds_back_later_stages)
            if is_in_folder and file.parts[0] in (job.output.name, *_SIDE_FILES.get(job.kind, ())):
                return job
        return None

    def rules_for(self, target: str) -> list[str]:
        """Return the rules that produce a result path. Any other target is returned unchanged."""
        path, run_folder = Path(os.path.abspath(target)), (self.store.root / self.plan.name).absolute()  # noqa: PTH100
        if not path.is_relative_to(run_folder):
            return [target]
        within = path.relative_to(run_folder)
        if str(within) in REPORT_FILES:
            return ["report"]
        found, choices = self._split(within), [node.rule for node in self._choices_behind(within)]
        if found is None:
            of_best = [jobs for key, jobs in self._jobs_by_key.items() if within == Path(BEST) == Path(key).parent]
            return [*choices, *(job.rule for jobs in of_best for job in jobs if job.is_target)] or [target]
        key, file = found
        if not file.parts:
            return [*choices, *(job.rule for job in self._jobs_by_key[key] if job.is_target)]
        job = self._job_that_writes(key, file)
        return [*choices, job.rule] if job else [target]

    def link_for(self, key: str, file: str) -> str:
        """Return the path that a user's rule takes as its input."""
        self._source(f"{key}/{file}")
        return str(self.links / key / file)

    def _source(self, path: str) -> tuple[list[Path], Path]:
        """Return the outputs that a file needs, and its real path. While a choice is open, that is not known."""
        choices = self._choices_behind(Path(path))
        best = self.plan.choice(BEST_RULE)
        if choices and (choices[0].is_place or path == f"{BEST}/config.yaml" or (best and best.problem)):
            return [node.output for node in choices], choices[0].output.parent / path
        job, real_file = self._resolve(path)
        return [job.output], real_file

    def _resolve(self, path: str) -> tuple[Job, Path]:
        """Return the job that makes a file, and the file's real path."""
        found = self._split(Path(path))
        if found is None:
            wanted = path.rpartition("/")[0]
            hint = did_you_mean(wanted, self._jobs_by_key) or f" There are: {some_of(self._jobs_by_key)}."
            raise StagewiseError(f'result_file names "{wanted}", which is not a stage or task of this run.{hint}')
        key, file = found
        job = self._job_that_writes(key, file) if file.parts else None
        if job is None:
            names = [job.output.name for job in self._jobs_by_key[key] if not job.spec.prepares_training]
            raise StagewiseError(
                f'result_file names "{file}", which no rule of {key} makes. They make: {some_of(names)}.'
            )
        if isinstance(job.owner, Task):
            return job, TaskFolder(job.folder).files / file
        if file.parts[0] == job.output.name:
            return job, job.output.parent / file
        return job, job.folder.path / file

    def real_file(self, path: str) -> Path:
        return self._source(path)[1]

    def inputs_of_link(self, path: str) -> list[str]:
        """Return the job's output, and a stamp file that is rewritten whenever the link's target changes.

        Without the stamp, undoing an edit would not rerun the user's rule, as the restored file is the older one.
        """
        outputs, real_file = self._source(path)
        if any(node.is_place for node in self._choices_behind(Path(path))):
            return list(map(str, outputs))
        stamp = self.stamps / digest([self.plan.name, path]) / "stamp"
        if not stamp.exists() or stamp.read_text(encoding="utf-8") != str(real_file):
            atomic.write_text(stamp, str(real_file))
        link = self.links / path
        if link.is_symlink() and not link.exists():  # Snakemake would stop at a broken link
            link.unlink()
        return [*map(str, outputs), str(stamp)]


def rule_groups(jobs: Sequence[Job]) -> dict[str, list[str]]:
    """Map names to rules: `train_small` to that rule in every variant, `evaluate_curve_small` to it at every step."""
    groups = defaultdict(list)
    for job in jobs:
        names = {job.general_name_for(key.rpartition("/")[2]) for key in job.keys}  # equal stages are one job
        if job.kind == "evaluate" and isinstance(job.owner, Stage):
            names.add(f"evaluate_{safe_name(job.owner.evaluation_requests[job.argument].name)}_{job.owner.name}")
        for name in names:
            groups[name].append(job.rule)
    return groups


def jobs_of_steps(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """Map each training rule to the jobs for its earlier steps, such as base@4000, which retraining also replaces."""
    training = [job for job in jobs if job.kind == "train" and isinstance(job.owner, Stage)]
    rules = {job.owner.fingerprint: job.rule for job in training}
    steps = defaultdict(list)
    for job in training:
        if isinstance(job.owner, Stage) and job.owner.whole_stage:
            steps[rules[job.owner.whole_stage]].append(job)
    return dict(steps)
