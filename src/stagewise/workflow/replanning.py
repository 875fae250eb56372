"""Plans a search again after each of its phases, with the config and the code that the run began with."""

from contextlib import suppress
from pathlib import Path

from stagewise.config.load import Config
from stagewise.errors import StagewiseError, how_to_continue
from stagewise.jobs.graph import Job
from stagewise.plan.fingerprints import digest
from stagewise.plan.stages import Plan, Stage
from stagewise.store import atomic
from stagewise.store.divergence import divergence_of
from stagewise.store.validity import CurrentInputs
from stagewise.workflow.outdated import RunOutlook
from stagewise.workflow.planning import outlook_for


class Replanner:
    """Decides whether a run has another phase."""

    def __init__(self, config: Config, first: RunOutlook) -> None:
        self.config = config
        self.store = first.store
        self.sources = first.current_inputs.sources
        self.graphs = {_graph_of(first.plan)}
        self.outputs: set[Path] = set()  # of the jobs of all phases so far

    def current(self) -> RunOutlook:
        return outlook_for(self.store, self.config, sources=self.sources)

    def has_diverged(self, job: Job) -> bool:
        """Whether the training job that has just failed did so by diverging."""
        assert isinstance(job.owner, Stage)
        atomic.refresh_listing(job.folder.path)
        with suppress(StagewiseError):
            return divergence_of(job.folder, job.owner, CurrentInputs(self.store, self.sources)) is not None
        return False

    def after(self, jobs: list[Job], outlook: RunOutlook) -> RunOutlook | None:
        """Return `outlook`, the current one, for the next phase; or None if these jobs have decided nothing new."""
        self.outputs.update(job.output for job in jobs)
        if changed := [job for job in outlook.outdated if job.output in self.outputs]:
            stop = f"That happened during this run, so the variants cannot be compared. To go on, {how_to_continue()}."
            raise StagewiseError("\n".join([*outlook.lines(changed), stop]))
        if (graph := _graph_of(outlook.plan)) in self.graphs:
            return None
        self.graphs.add(graph)
        return outlook


def _graph_of(plan: Plan) -> str:
    results = [[result.key, result.fingerprint] for result in plan.results]
    diverged = [stage.key for stage in plan.stages if stage.diverged]
    return digest([results, diverged, [one.identity for one in plan.choices], [place.rule for place in plan.places]])
