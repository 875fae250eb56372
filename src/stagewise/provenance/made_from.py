"""The record of what a stage, a task, an evaluation or an export was made from."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from stagewise.file_digests import text_digest


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class SourceFile(_Stored):
    """One of the user's modules or scripts, as a job ran it."""

    path: str  # relative, if it is in the project
    sha256: str
    by_path: bool = False  # a plain import of its name would find a different file, or none


class Code(_Stored):
    """The user's code that a job could reach."""

    modules: dict[str, SourceFile] = {}  # by their import names; a script by its path
    roots: list[str] = []  # the job's entry points, in the forms that reachability.py lists
    archive: str | None = None  # the name of the zip file in the store that holds the modules


class DivisionSettings(NamedTuple):
    """How a config divides a stage's batches."""

    micro_batch_size: int | None
    processes: int


class Division(_Stored):
    """How a stage divided its batches, recorded only if its result depends on that."""

    reason: str
    batch_size: int
    micro_batch_size: int | None  # None where the loader makes its own batches
    processes: int | None  # None where their number does not matter

    @property
    def subject(self) -> str:
        parts = {"the micro-batch size": self.micro_batch_size, "the number of processes": self.processes}
        return " and ".join(name for name, value in parts.items() if value)

    def under(self, settings: DivisionSettings) -> "Division":
        """Return a copy with the micro-batch size and process count that `settings` give."""
        size = settings.micro_batch_size or max(1, self.batch_size // settings.processes)
        changes = {
            "micro_batch_size": self.micro_batch_size and size,
            "processes": self.processes and settings.processes,
        }
        return self.model_copy(update=changes)

    def edits_to(self, other: "Division") -> list[str]:
        pairs = {
            "the micro-batch size": (self.micro_batch_size, other.micro_batch_size),
            "the number of processes": (self.processes, other.processes),
        }
        changed = [f"{name} was {old} and is {new}" for name, (old, new) in pairs.items() if old and new and old != new]
        return [f"{' and '.join(changed)}, which matters as {self.reason}"] if changed else []


class Inputs(_Stored):
    """The inputs of a result that can change without changing its fingerprint."""

    code: Code = Code()
    data: dict[str, str] = {}  # by path or pattern, the digest of the contents
    files: dict[str, dict[str, str]] = {}  # for small folders and patterns, a short digest of each file
    untracked: list[str] = []  # the paths that those digests leave out
    written: dict[str, str] = {}  # the files among the data that the code wrote itself, which they leave out too
    division: Division | None = None

    @property
    def identity(self) -> str:
        parts = {"code", "data", "division"} if self.division else {"code", "data"}
        return text_digest(self.model_dump_json(include=parts))[:16]


class Span(Inputs):
    """A range of steps with the same code, data, packages and hardware. Only a stage can have several."""

    from_step: int = 0
    kept: list[str] = []  # the edits since the previous span, which `stagewise keep` accepted
    packages: dict[str, str] = {}
    hardware: dict[str, str | int | bool] = {}
    commit: str | None = None

    def differences_from(self, earlier: "Span") -> list[str]:
        """Describe the changes to packages and hardware that both spans list, such as `torch 2.9 -> 2.10`."""
        before, now = ({**span.packages, **span.hardware} for span in (earlier, self))
        return [f"{name} {value} -> {now[name]}" for name, value in before.items() if now.get(name, value) != value]


class MadeFrom(_Stored):
    """What produced a result. It is reused only if this matches the run's config, code and data."""

    conditions: dict[str, str] = {}  # the settings outside the fingerprint that it turned out to depend on
    results: dict[str, str] = {}  # by folder, the digest of each stage's weights or task's files that it used
    spans: list[Span] = []  # empty until it has saved something
    seconds: float = 0  # compute time
    inexact: list[str] = []  # each inexact resume that the user has accepted
    nondeterministic: str | None = None  # why it trained with nondeterministic GPU kernels
    failed_resume: str | None = None  # why the last attempt stopped, until the user accepts it
    unchecked_resumes: list[int] = []  # the steps of resumes with no trace to compare with

    def spans_until(self, step: int) -> list[Span]:
        """Return the spans that led to the state at `step`."""
        return [span for span in self.spans if span.from_step < step] or self.spans[:1]

    def span_of(self, step: int) -> Span | None:
        """The span in which the state at this step was reached."""
        return self.spans_until(step)[-1] if self.spans else None


class Kept(Inputs):
    """Changed code and data for which `stagewise keep` has declared a result valid."""

    instead_of: str  # the `identity` of the result's last span at that time
    edits: list[str]
