from pathlib import Path

import pytest

from harness import OWN, command, config, write

WITNESS = config(OWN, model="habits.Witness", callbacks=None)


def verified(settings, *words, ok):
    write(settings)
    output = command("verify", *words, ok=ok)
    assert not Path("results").exists()
    assert list(Path(".snakemake/stagewise").glob("verify-*")) == []
    return output


@pytest.mark.slow
def test_exact_code_passes_each_trial_in_each_stage():
    stages = [{"name": "a", "steps": 500}, {"name": "b", "epochs": 9, "resources": {"processes": 4}}]
    output = verified(config(stages=stages), ok=True)
    assert output.count("With a restart after step 3 and 9 of 12: the same bits.") == 2
    assert output.count("With 2 workers in place of 0: the same bits.") == 2
    assert output.count("On two processes: the same batches, and the same bits.") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "finding"),
    [({"strategy": "fsdp"}, "the same bits."), ({"gradient_sum": "fastest"}, "the same first step")],
)
def test_two_processes_are_tried_as_the_config_has_them(trainer, finding):
    output = verified(config(trainer=trainer), "--steps", 4, ok=True)
    assert f"On two processes: the same batches, and {finding}" in output


@pytest.mark.slow
def test_what_one_process_cannot_mirror_is_not_tried():
    assert "On two processes: not tried" in verified(config(OWN, model="toys.ByHand"), "--steps", 4, ok=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sections", "finding"),
    [
        ({"model": {"_target_": "habits.Leaky", "where": "forward"}}, "DIFFERS at step 4, first in forward"),
        ({"model": {"_target_": "habits.Leaky", "where": "update"}}, "DIFFERS at step 4, first in update"),
        (
            {"model": {"_target_": "habits.Leaky", "where": "rank"}},
            "two processes: DIFFERS at step 1, first in forward",
        ),
        ({"data": "habits.ByWorker"}, "workers in place of 0: DIFFERS at step 1, first in data"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_inexact_code_is_found_with_where_it_differs_first(sections, finding):
    assert finding in verified({**WITNESS, "data": "habits.Numbers", **sections}, "a", ok=False)


def test_a_bug_is_shown_with_its_traceback():
    output = verified(config(model={"_target_": "toys.Net", "width": "wide"}), ok=False)
    assert 'toys.py", line' in output
