"""Asks an Optuna sampler for the next trials. The study is built anew each time, by repeating it from its start."""

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

from stagewise.config.instantiate import build, problems
from stagewise.config.search import Draw, Range
from stagewise.errors import ConfigError, needs_extra
from stagewise.plan.choices import Choice
from stagewise.plan.stages import Plan
from stagewise.store.folders import Store

with needs_extra("A sampler", "search"):
    import optuna


def draw_trials(store: Store, plan: Plan, choice: Choice) -> list[Draw]:
    """Return a whole batch, even if the search needs fewer, so that it can be made longer."""
    samples = [one for one in plan.choices if one.kind == "sample"]
    samples = samples[: samples.index(choice) + 1]
    study = _Study(samples[0])
    for earlier, following in itertools.pairwise(samples):
        study.repeat(json.loads(store.choice_file(earlier).read_bytes())["draws"], following.given["scores"])
    return [study.values_of(trial) for trial in study.ask()]


class _Study:
    def __init__(self, first: Choice) -> None:
        given = first.given
        self.at_once = given["at_once"]
        self.space = {key: axis if isinstance(axis, int) else Range(**axis) for key, axis in given["space"].items()}
        self.distributions = {key: _distribution(axis) for key, axis in self.space.items()}
        for problem in problems(given["sampler"], offered=("seed",)):
            raise ConfigError(" ".join([".".join([first.named_at, *map(str, problem.path)]), problem.predicate]))
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = build(given["sampler"], offered={"seed": given["seed"]})
        if not isinstance(sampler, optuna.samplers.BaseSampler):
            raise ConfigError(f"{first.named_at} is not a sampler of Optuna, such as optuna.samplers.TPESampler.")
        self.study = optuna.create_study(direction="maximize", sampler=sampler, study_name="search")

    def ask(self) -> list[optuna.Trial]:
        return [self.study.ask(self.distributions) for _ in range(self.at_once)]

    def values_of(self, trial: optuna.Trial) -> Draw:
        params: Mapping[str, Any] = trial.params
        return {
            key: params[key] if isinstance(axis, int) else axis.rounded(params[key]) for key, axis in self.space.items()
        }

    def repeat(self, draws: list[Draw], scores: list[float | None]) -> None:
        """Ask for an earlier batch again, and tell its scores. A diverged trial has the worst."""
        for trial, draw, score in zip(self.ask(), draws, scores, strict=True):
            value = -math.inf if score is None else score
            if self.values_of(trial) == draw:
                self.study.tell(trial, value)
            else:  # another release of Optuna drew it
                self.study.tell(trial, state=optuna.trial.TrialState.FAIL)
                self.study.add_trial(
                    optuna.trial.create_trial(params=draw, distributions=self.distributions, value=value)
                )


def _distribution(axis: Range | int) -> optuna.distributions.BaseDistribution:
    if isinstance(axis, int):
        return optuna.distributions.CategoricalDistribution(list(range(axis)))
    if axis.is_whole:
        return optuna.distributions.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return optuna.distributions.FloatDistribution(axis.low, axis.high, log=axis.log)
