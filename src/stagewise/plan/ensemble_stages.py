"""Plans ensembles. An ensemble is a zero-step stage whose model holds the final models of several variants."""

from collections.abc import Iterator

from stagewise.config.names import STAGE_SOURCE
from stagewise.config.schema.settings import Init, Settings
from stagewise.config.sweeps import variant_name
from stagewise.config.tree import TARGET, Node
from stagewise.plan.fingerprints import digest, training_parts
from stagewise.plan.planning_context import FolderRequest, StoredResults
from stagewise.plan.results import CERTAIN_CONDITIONS, key_of
from stagewise.plan.stages import Stage

NAME = "ensemble"
_FROM_FIRST_MEMBER = ("data", "loader", "loss", "losses", "metrics", "blocks", "holdout", "seed", "test", "debug")


def ensembles(stages: list[Stage], over: Node | None, stored: StoredResults) -> Iterator[Stage]:
    """For each last stage, one ensemble of the variants that differ only in the keys that `over` holds."""
    if over is None:
        return
    groups: dict[tuple[str, str], list[Stage]] = {}
    for stage in stages:
        if stage.last:
            groups.setdefault((variant_name(_other_values(stage, over)), stage.name), []).append(stage)
    has_several_leaves = len({name for _, name in groups}) > 1
    for members in groups.values():
        if not all(member.settings.loss or member.settings.losses for member in members):
            raise over.error("averages models' outputs, so it needs an nn.Module with a loss section.")
        if len({(member.blocks, member.evaluation("validation"), member.settings.holdout) for member in members}) > 1:
            raise over.error("joins variants with different blocks, evaluation data or metrics. They must agree.")
        name = f"{NAME}_{members[0].name}" if has_several_leaves else NAME
        yield _ensemble_of(members, name, _other_values(members[0], over), stored)


def _other_values(stage: Stage, over: Node) -> dict[str, str]:
    return {key: value for key, value in stage.values.items() if key not in over.value}


def _ensemble_of(members: list[Stage], name: str, values: dict[str, str], stored: StoredResults) -> Stage:
    first = members[0]
    sources = {f"{STAGE_SOURCE}{member.key}": member.fingerprint for member in members}
    init = [
        Init.model_validate({"from": source, "prefix": "", "into": f"members.{number}"})
        for number, source in enumerate(sources)
    ]
    settings = _joined([member.settings for member in members], init)
    fingerprinted = _joined([member.fingerprinted for member in members], init)
    fingerprint = digest([training_parts(fingerprinted), list(sources.values())])
    return Stage(
        name=name,
        after=[member.key for member in members],
        uses=first.uses,
        values=values,
        settings=settings,
        fingerprinted_settings=None if fingerprinted == settings else fingerprinted,
        fingerprint=stored.folder_for(
            FolderRequest(fingerprint, {}, key_of(values, name), untracked=fingerprinted.untracked)
        ),
        declared=fingerprint,
        lineage=fingerprint,
        sources=sources,
        blocks=first.blocks,
        blocks_from=first.fingerprint if first.blocks else None,
        start=0,
        last=True,
        run=first.run,
        conditions={
            condition: value for condition, value in first.conditions.items() if condition not in CERTAIN_CONDITIONS
        },
        places=first.places,
    )


def _joined(members: list[Settings], init: list[Init]) -> Settings:
    template = members[0]
    one_process = {"gpus": min(template.resources.gpus, 1), "nodes": 1, "processes": None}
    return Settings(
        **{key: getattr(template, key) for key in _FROM_FIRST_MEMBER},
        model={TARGET: "stagewise.Ensemble", "members": [member.model for member in members]},
        evaluations={label: entry for label, entry in template.evaluations.items() if not entry.at},
        steps=0,
        init=init,
        trainer=template.trainer.model_copy(update={"compile": False}),
        validation=template.validation.model_copy(update=dict.fromkeys(template.validation.DURING_TRAINING)),
        export=template.export.model_copy(update={"submodule": None, "tokenizer": None, "publish": None}),
        resources=template.resources.model_copy(update=one_process),
    )
