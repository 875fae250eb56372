"""The jobs that choose: they ask a sampler for trials, record a promotion, or make the best variant's folder."""

import json
import logging
from pathlib import Path
from typing import Any

from stagewise.config.choosing import BEST
from stagewise.errors import StagewiseError, some_of
from stagewise.plan.choices import Choice, Ranking
from stagewise.plan.stages import Plan
from stagewise.store import atomic
from stagewise.store.folders import Store
from stagewise.store.links import link_best

log = logging.getLogger(__name__)


def make_choice(store: Store, plan: Plan, rule: str) -> None:
    choice = plan.choice(rule)
    assert choice is not None
    if choice.problem:
        raise StagewiseError(choice.problem)
    output = store.choice_file(choice)
    if choice.kind == "sample":
        from stagewise.jobs.sampling import draw_trials

        contents: dict[str, Any] = {"draws": draw_trials(store, plan, choice)}
    else:
        ranking = next(ranking for ranking in plan.rankings if ranking.stage == choice.given["stage"])
        chosen = [standing.name for standing in ranking.chosen]
        contents = {"chosen": chosen, **ranking.model_dump(include={"stage", "standings"})}
        if choice.kind == "best":
            _make_best_folder(choice, output.with_name(BEST))
        else:
            _announce(ranking)
    atomic.write_text(output, json.dumps(contents, indent=2, ensure_ascii=False) + "\n")
    link_best(store, plan)


def _announce(ranking: Ranking) -> None:
    chosen = [f"{one.name} ({ranking.measure} {ranking.value_of(one):.4g})" for one in ranking.chosen]
    log.info("%d of %d go on: %s.", len(chosen), len(ranking.standings), some_of(chosen))


def _make_best_folder(choice: Choice, folder: Path) -> None:
    for name, target in choice.given["folders"].items():
        atomic.symlink(folder / name, Path(target))
    atomic.write_text(folder / "config.yaml", choice.given["config"])
