"""The decisions of a stage with a range of nodes, and what its config may say."""

import pytest

from harness import STORE, config, launch, plan, result, uninterrupted
from stagewise.errors import StagewiseError
from stagewise.jobs.graph import jobs_of
from stagewise.launch.elastic import sizing
from stagewise.launch.elastic.member import _excluding
from stagewise.store.attempts import Attempt, seconds_lost
from stagewise.store.job_groups import Allocation

COUNTS = [1, 2, 4, 8]
RANGE = config(
    model={"_target_": "toys.Net", "norm": False},
    loader={"micro_batch_size": 2},
    resources={"nodes": {"min": 1, "max": 8}},
    callbacks=[],
)


def jobs(*sizes):
    return [Allocation(number=str(at), nodes=["n"] * size, deadline=None) for at, size in enumerate(sizes)]


def sizes_of(chosen):
    return chosen and [len(job.nodes) for job in chosen]


def attempt(nodes, began=1, seconds=100, step=100, end=10_000, speed=None):
    """It takes 10 s to start and 2 s to stop."""
    times = {"began": began, "seconds": seconds, "first_step_after": 10, "last_step_after": seconds - 2}
    return Attempt(number=1, nodes=nodes, first_step=0, step=step, end=end, speed=speed or nodes, **times)


@pytest.mark.parametrize(
    ("held", "counts", "expected"),
    [((1, 1, 2, 4), COUNTS, [1, 1, 2, 4]), ((1, 2, 4), COUNTS, [4]), ((1, 2), COUNTS, [2]), ((1,), [2, 3], [])],
)
def test_the_jobs_that_train_add_up_to_the_largest_usable_count(held, counts, expected):
    assert sizes_of(sizing.largest_usable(jobs(*held), counts)) == expected


@pytest.mark.parametrize(
    ("last", "deadline", "pays"),
    [
        (attempt(1), 10_000, True),
        (attempt(1, end=160), 10_000, True),  # it saves 30 s, for two pauses of 13 s
        (attempt(1, end=150), 10_000, False),
        (attempt(1), 150, False),
    ],
)
def test_it_grows_only_if_the_time_saved_pays_for_the_pauses(last, deadline, pays):
    assert sizing.History([last]).growth_pays(1, 2, now=100, deadline=deadline) == pays


def test_it_does_not_grow_to_a_size_that_was_no_faster():
    assert not sizing.History([attempt(2, speed=1), attempt(1)]).growth_pays(1, 2, now=0, deadline=1e6)


def test_it_waits_longer_each_time_that_new_nodes_were_lost_before_they_paid():
    once = [attempt(1), attempt(2, seconds=15), attempt(1, began=1000)]
    twice = [*once, attempt(2, seconds=15), attempt(1, began=1000)]

    def pays(attempts, now):
        return sizing.History(attempts).growth_pays(1, 2, now=now, deadline=1e6)

    assert [pays(once, 1059), pays(once, 1061), pays(twice, 1119), pays(twice, 1121)] == [False, True, False, True]
    assert pays([attempt(1), attempt(2), attempt(1, began=1000)], 1001)


@pytest.mark.parametrize(
    ("held", "has", "needs", "expected"),
    [
        ((1, 1, 2, 4), 0, 1, [1, 1, 2]),
        ((1, 1, 2, 4), 2, 2, [1, 1, 2]),
        ((1, 1, 2), 2, 2, None),
        ((1, 1), 1, 1, None),  # the two would only swap places
        ((1, 1), 0, 4, [1]),
        ((1,), 0, 1, None),
    ],
)
def test_it_gives_nodes_to_another_stage_only_if_that_is_fairer(held, has, needs, expected):
    assert sizes_of(sizing.jobs_to_keep(jobs(*held), COUNTS, other_has=has, other_needs=needs)) == expected


def test_the_time_lost_includes_the_steps_that_are_repeated():
    before = attempt(1, began=1)  # its step 100 ends at 99 s
    after = attempt(2, began=120).model_copy(update={"first_step": 91})  # step 92 at 130 s, and so step 100 at 134 s
    assert seconds_lost(before, after) == 35


def test_a_request_for_more_nodes_keeps_the_users_exclusions():
    assert _excluding(["-x", "a[1-2]", "--exclude=b", "--exclusive"], ["c"]) == ["--exclude=a[1-2],b,c"]


def test_only_counts_that_divide_each_steps_micro_batches_are_used():
    resources = {"nodes": {"min": 2, "max": 8}, "processes": 2, "runtime": {"min": "30m", "max": "4h"}}
    made = plan(
        config(RANGE, resources=resources, loader={"batch_size": 108}, ramps={"loader.batch_size": {0: 108, 4: 36}})
    )
    assert made.stages[0].settings.node_counts == [3]
    requests = {job.kind: job.resource_request().resources for job in jobs_of(STORE, made)}
    assert (requests["train"]["nodes"], requests["train"]["runtime"], requests["test"]["runtime"]) == (3, 240, 240)
    assert "--time-min=30" in requests["train"]["slurm_extra"]
    assert "slurm_extra" not in requests["test"]
    assert (
        made.stages[0].fingerprint
        == plan(config(RANGE, resources=None, loader={"batch_size": 108}, ramps={"loader.batch_size": {0: 108, 4: 36}}))
        .stages[0]
        .fingerprint
    )


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"loader": {"micro_batch_size": None}}, "needs loader.batch_size and loader.micro_batch_size"),
        ({"resources": {"nodes": {"min": 5, "max": 7}}}, "has no count"),
        ({"resources": {"nodes": {"min": 4, "max": 2}}}, "min above its max"),
        ({"resources": {"nodes": {"max": 2}}}, "exactly the keys min and max"),
        ({"resources": {"nodes": {"min": 0, "max": 2}}}, "greater than or equal to 1"),
        ({"resources": {"nodes": {"min": 1, "max": 10**9}}}, "4096"),
        ({"resources": {"runtime": {"min": "soon", "max": "4h"}}}, "Write minutes"),
        ({"tasks": {"t": {"shell": "true", "resources": {"runtime": {"min": 1, "max": 2}}}}}, "cannot save and resume"),
    ],
)
def test_a_bad_range_is_refused(sections, message):
    with pytest.raises(StagewiseError, match=rf"config.yaml:\d+: .*{message}"):
        plan(config(RANGE, **sections))


@pytest.mark.slow
def test_outside_slurm_it_runs_at_its_smallest_unless_the_result_depends_on_the_process_count():
    assert result(launch(RANGE).path) == uninterrupted(config(RANGE, resources=None))
    error = launch(config(RANGE, callbacks=["toys.Journal"])).record().error
    assert "is a range, but the result depends on the number of processes" in error
