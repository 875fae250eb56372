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
    by_path: bool = False  # a plain import of its name would find another file, or none


class Code(_Stored):
    """The user's code that a job could reach."""

    modules: dict[str, SourceFile] = {}  # by their import names; a script by its path
    roots: list[str] = []  # where the job entered it; reachability.py has their forms
    archive: str | None = None  # the name of the zip file in the store that holds the modules


class DivisionSettings(NamedTuple):
    """How a config divides a stage's batches."""

    micro_batch_size: int | None
    processes: int


class Division(_Stored):
    """How a stage has divided its batches, as far as its result depends on that."""

    reason: str
    batch_size: int
    micro_batch_size: int | None  # None where the loader makes its own batches
    processes: int | None  # None where their number does not matter

    @property
    def subject(self) -> str:
        parts = {"the micro-batch size": self.micro_batch_size, "the number of processes": self.processes}
        return " and ".join(name for name, value in parts.items() if value)

    def under(self, settings: DivisionSettings) -> "Division":
        """The same dependence, with the numbers that these settings give."""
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
    """What an edit can change without changing the fingerprint."""

    code: Code = Code()
    data: dict[str, str] = {}  # by path or pattern, the digest of the contents
    files: dict[str, dict[str, str]] = {}  # for those of them that hold a few files, a short digest of each
    untracked: list[str] = []  # the paths that those digests leave out
    division: Division | None = None

    @property
    def identity(self) -> str:
        parts = {"code", "data", "division"} if self.division else {"code", "data"}
        return text_digest(self.model_dump_json(include=parts))[:16]


class Span(Inputs):
    """A stretch of steps with the same code, data, packages and hardware. Only a stage can have several."""

    from_step: int = 0
    kept: list[str] = []  # the edits since the span before, over which `stagewise keep` let the stage go on
    packages: dict[str, str] = {}
    hardware: dict[str, str | int | bool] = {}
    commit: str | None = None

    def differences_from(self, earlier: "Span") -> list[str]:
        """Such as `torch 2.9 -> 2.10`, for the packages and the hardware that both name."""
        before, now = ({**span.packages, **span.hardware} for span in (earlier, self))
        return [f"{name} {value} -> {now[name]}" for name, value in before.items() if now.get(name, value) != value]


class MadeFrom(_Stored):
    """A result stands for a run only if this agrees with the run's config, code and data."""

    conditions: dict[str, str] = {}  # the settings outside the fingerprint that it turned out to depend on
    results: dict[str, str] = {}  # by folder, the digest of each stage's weights or task's files that it used
    spans: list[Span] = []  # none before it has saved anything
    seconds: float = 0  # that it took
    inexact: list[str] = []  # each resume that was not exact, and that the user has let go on
    nondeterministic: str | None = None  # why it has trained on a GPU with kernels whose bits may differ each time
    failed_resume: str | None = None  # why the last attempt has stopped, until the user lets it go on
    unchecked_resumes: list[int] = []  # the steps at which there was nothing to compare with

    def spans_until(self, step: int) -> list[Span]:
        """Those that the state at this step was made in."""
        return [span for span in self.spans if span.from_step < step] or self.spans[:1]

    def span_of(self, step: int) -> Span | None:
        """The span in which the state at this step was reached."""
        return self.spans_until(step)[-1] if self.spans else None


class Kept(Inputs):
    """Other code and data, for which `stagewise keep` has let a result stand."""

    instead_of: str  # the `identity` of the result's last span at that time
    edits: list[str]
