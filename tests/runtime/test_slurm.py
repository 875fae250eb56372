import pytest

from stagewise.runtime.slurm import QueuedJob


@pytest.mark.parametrize(
    ("reason", "is_held"),
    [
        ("JobHoldMaxRequeue", True),
        ("launch failed requeued held", True),
        ("launch failure limit exceeded requeued held", True),
        ("user env retrieval failed requeued held", True),
        ("job requeued in held state", False),  # by the user
        ("JobHeldUser", False),
    ],
)
def test_a_job_that_slurm_has_given_up_on_is_known_by_its_reason(reason, is_held):
    assert QueuedJob("train", "PENDING", reason).is_held_by_slurm == is_held
