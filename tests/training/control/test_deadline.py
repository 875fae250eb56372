import math

import pytest

from stagewise.runtime.slurm import read_duration
from stagewise.training.control.interruptions import Deadline


def stop_time(step, save, validation=0, limit=3600):
    """When the last save ends, for several processes, which hear of a wish one step later."""
    deadline, now, wishes = Deadline(limit, 0), 0, (False, False)
    for number in range(1, 10**6):
        now += step + validation * (number % 10 == 0)
        deadline.note_step(now)
        (late, trial), wishes = wishes, (deadline.is_near(now), deadline.wants_trial_save(now) and not wishes[1])
        if late or trial:
            now += save
            deadline.note_save(now - save, now)
        if late:
            return now
    return math.inf


@pytest.mark.parametrize(("step", "save", "validation"), [(0.1, 1, 0), (60, 1, 0), (1, 300, 0), (1, 20, 200)])
def test_the_margin_follows_the_measured_times(step, save, validation):
    assert 0 < 3600 - stop_time(step, save, validation) < 12 + 3 * step + save + 2 * validation


def test_without_a_limit_there_is_no_stop():
    deadline = Deadline(math.inf, 0)
    assert (deadline.is_near(1e9), deadline.wants_trial_save(1e9)) == (False, False)


@pytest.mark.parametrize(
    ("text", "seconds"), [("0:59", 59), ("1:02:03", 3723), ("2-00:00:01", 172801), ("UNLIMITED", None)]
)
def test_slurms_durations_are_read(text, seconds):
    assert read_duration(text) == seconds
