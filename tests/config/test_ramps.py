import itertools
import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import config, plan
from mix_setups import member, mix
from stagewise import StagewiseError
from stagewise.config.ramps import Ramp

POINTS = st.dictionaries(st.integers(0, 12), st.integers(0, 4), min_size=1, max_size=4)
MIX = mix({"web": member("Indexed", 0), "code": member("Indexed", 1000)}, {"web": 1, "code": 1})
TERMS = {"loss": None, "losses": {"main": {"loss": "torch.nn.L1Loss"}}}
GROUPS = {"_target_": "torch.optim.SGD", "lr": 0.1, "groups": [{"keys": "head.*", "lr": 1}]}


def values(key, points):
    """At the steps 0 to 14."""
    steps = sorted(points)
    found = [points[steps[0]]] * steps[0]
    for first, last in itertools.pairwise(steps):
        rise = 0 if key == "loader.batch_size" else Fraction(points[last] - points[first], last - first)
        found += [points[first] + rise * number for number in range(last - first)]
    return found + [points[steps[-1]]] * (15 - steps[-1])


@given(st.sampled_from(["optimizer.lr", "loader.batch_size"]), POINTS, POINTS, st.integers(1, 14))
def test_ramps_are_compared_by_their_values(key, one, other, step):
    first, second = Ramp(key, one), Ramp(key, other)
    expected = values(key, one), values(key, other)
    assert [first.at(at) for at in range(15)] == list(map(float, expected[0]))
    differing = [at for at in range(step, 15) if expected[0][at] != expected[1][at]]
    assert first.first_difference(second, step) == min(differing, default=math.inf)
    assert (first.until(step) == second.until(step)) == (expected[0][:step] == expected[1][:step])
    assert (first.until(None) == second.until(None)) == (expected[0] == expected[1])


def test_a_stage_replaces_a_whole_ramp_and_inherits_the_others():
    stages = [{"name": "a", "steps": 1}, {"name": "b", "steps": 1, "ramps": {"optimizer.lr": {1e3: 1}}}]
    chosen = config(ramps={"optimizer.lr": {0: 0, 5: 1}, "model.scale": {0: 2}}, stages=stages)
    assert plan(chosen).stages[1].settings.ramps == {"optimizer.lr": {1000: 1}, "model.scale": {0: 2}}


def after_a_ramp(second):
    return {
        "stages": [{"name": "a", "steps": 1, "ramps": {"optimizer.lr": {0: 1}}}, {"name": "b", "steps": 1, **second}]
    }


@pytest.mark.parametrize(
    ("sections", "facts"),
    [
        ({"ramps": {"optimiser.lr": {0: 1}}}, 'ramps.optimiser.lr cannot be ramped.* "optimizer.lr"'),
        ({"ramps": {"trainer.gradient_clip_val": {0: 1}}}, "cannot be ramped.* loader.batch_size"),
        ({"ramps": {"optimizer": {"lr": {0: 1}}}}, "dotted key"),
        ({"ramps": {"optimizer.lr": [0, 1]}}, r"ramps.optimizer.lr .*\{0: "),
        ({"ramps": {"optimizer.lr": {-1: 1}}}, "step -1"),
        ({"ramps": {"optimizer.lr": {0: math.nan}}}, "nan at step 0"),
        ({"ramps": {"optimizer.lr": {0: -1}}}, "negative"),
        ({"ramps": {"optimizer.lr": dict.fromkeys(range(1001), 1)}}, "1,000 points"),
        ({"ramps": {"optimizer.lr": {0: 1}}, "optimizer": GROUPS}, r"head.\*.* optimizer.groups.0.lr"),
        ({"ramps": {"loader.batch_size": {0: 8, 5: 10}}, "loader": {"micro_batch_size": 4}}, "step 5 is 10.* 8 or 12"),
        ({"ramps": {"loader.batch_size": {0: 8.5}}}, "8.5.* whole number"),
        ({"ramps": {"losses.mian.weight": {0: 1}}, **TERMS}, '"mian".* "main"'),
        ({"ramps": {"losses.main.weight": {0: 0, 9: 1}}, **TERMS, "select": "best"}, "loss_main: min"),
        ({"ramps": {"data.weights.cod": {0: 1}}, "data": MIX}, '"cod".* "code"'),
        ({"ramps": {"data.weights.code": {0: 1, 5: -1}}, "data": MIX}, "ramps.data.weights.code .*negative"),
        (
            {"ramps": {"data.weights.code": {0: 1, 5: 0}}, "data": {**MIX, "weights": {"web": 0, "code": 1}}},
            "0 at step 5",
        ),
        ({"data": {**MIX, "weights": {"web": -1, "code": 1}}}, "data.weights.web is -1"),
        ({"data": {**MIX, "weights": {"web": 0, "code": 0}}}, "data.weights .*all weights at 0"),
        ({"data": {**MIX, "weights": {"web": 1, "cod": 1}}}, 'data.weights.cod .*"code"'),
        ({"data": {**MIX, "weights": {"web": 1}}}, "no weight for code"),
        (after_a_ramp({"optimizer": {"lr": 0.5}}), r"optimizer.lr would have no effect.*optimizer.lr: null"),
        (after_a_ramp({"ramps": {"optimizer.LR": None}}), 'ends no ramp.* "optimizer.lr"'),
        ({"stages": [{"name": "a", "tokens": 9, "steps": 1}]}, "steps and tokens"),
        ({"stages": [{"name": "a", "tokens": 9}], "data": {"_target_": "stagewise.Table"}}, "tokens .*table"),
    ],
)
def test_a_mistake_is_reported_with_its_line_before_any_job(sections, facts):
    with pytest.raises(StagewiseError, match=rf"config.yaml:\d+: .*{facts}"):
        plan(config(**sections))
