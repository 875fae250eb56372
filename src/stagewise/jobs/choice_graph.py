"""The nodes that choices and open places add to a plan's jobs."""

from dataclasses import dataclass
from pathlib import Path

from stagewise.jobs.kinds import KINDS
from stagewise.plan.choices import Choice, Place
from stagewise.plan.stages import Plan, Stage
from stagewise.store.folders import Store

_SUMMARIES = {
    "sample": "Ask the sampler for the next trials.",
    "promote": "Choose the variants that go on from a stage.",
    "best": "Link the best variant's results, and write its config.",
}


@dataclass(frozen=True)
class ChoiceNode:
    """The rule of a choice, or of a place. A place never runs, and its output never exists."""

    source: Choice | Place
    output: Path
    needs: list[Path]

    @property
    def rule(self) -> str:
        return self.source.rule

    @property
    def is_place(self) -> bool:
        return isinstance(self.source, Place)

    @property
    def log(self) -> Path:
        return self.output.with_suffix(".log")

    @property
    def summary(self) -> str:
        if isinstance(self.source, Choice):
            return _SUMMARIES[self.source.kind]
        return "A place that a choice will fill." if self.source.name else "A choice that waits for scores."


def choice_nodes(store: Store, plan: Plan) -> dict[str, ChoiceNode]:
    """By rule, the plan's choices and then its places."""
    outputs = {choice.rule: store.choice_file(choice) for choice in plan.choices}
    outputs.update({place.rule: store.path / "places" / place.rule for place in plan.places})
    sources: list[Choice | Place] = [*plan.choices, *plan.places]
    nodes = {}
    for source in sources:
        stages = map(plan.stage, source.stages)
        needs = [store.folder(stage.fingerprint).evaluation(stage, "validation") for stage in stages]
        needs += [outputs[rule] for rule in source.after]
        if isinstance(source, Choice) and source.kind == "best":  # a model that misses its gate is not handed out
            own = [plan.result(key) for key in source.given.get("keys", {}).values()]
            gated = [one for one in own if one.settings.require and isinstance(one, Stage) and one.reaches_end]
            needs += [KINDS["gate"].output(store.folder(stage.fingerprint), stage, "") for stage in gated]
        nodes[source.rule] = ChoiceNode(source, outputs[source.rule], list(dict.fromkeys(needs)))
    return nodes
