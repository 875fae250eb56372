"""Records which values of the data's ramps each sample of a stream was read with, so that a replay can repeat them."""

import bisect
from collections.abc import Mapping, Sequence
from typing import TypedDict

from stagewise.config.ramps import Points, Ramp, ramps_of
from stagewise.data.ramped_data import DataSchedule


class Run(TypedDict):
    """From one sample on, each `size` samples are `stride` steps further in the ramps. Checkpoints store these keys.

    A run that lasts into later epochs has the values of its first step there.
    """

    epoch: int
    samples: int  # read in that epoch before it
    step: int
    stride: int
    size: int
    ramps: dict[str, Points]
    whole_steps: bool  # whether a Mix ends its epoch without drawing the samples that do not fill a step


class RampLog:
    """It is empty for a stream without ramps, and grows only where the last run does not predict a step's values."""

    def __init__(self, runs: Sequence[Run] = ()) -> None:
        self.runs = list(runs)  # replaced and never changed, as positions refer to it
        self._ramps: dict[int, tuple[object, dict[str, Ramp]]] = {}

    def _run_at(self, epoch: int, sample: int) -> Run | None:
        count = bisect.bisect_right(self.runs, (epoch, sample), key=lambda run: (run["epoch"], run["samples"]))
        return self.runs[count - 1] if count else None

    def at(self, epoch: int, sample: int) -> tuple[Mapping[str, Ramp], int]:
        """The ramps and the step for a sample."""
        run = self._run_at(epoch, sample)
        if run is None:
            return {}, 0
        if id(run["ramps"]) not in self._ramps:
            self._ramps[id(run["ramps"])] = run["ramps"], ramps_of(run["ramps"])
        steps = (sample - run["samples"]) // run["size"] if epoch == run["epoch"] else 0
        return self._ramps[id(run["ramps"])][1], run["step"] + steps * run["stride"]

    def has_whole_steps(self, epoch: int, sample: int) -> bool:
        return bool((run := self._run_at(epoch, sample)) and run["whole_steps"])

    def end_of_epoch(self, epoch: int, sample: int, length: int) -> int:
        """Where a Mix of `length` samples in an epoch stops, as seen from a sample."""
        run = self._run_at(epoch, sample)
        if run is None or not run["whole_steps"]:
            return length
        return length - (length - (run["samples"] if epoch == run["epoch"] else 0)) % run["size"]

    def note(self, epoch: int, sample: int, schedule: DataSchedule, turns: range, size: int, whole_steps: bool) -> bool:
        """Record the values for the step that starts at a sample. Return whether they differ from the recorded ones.

        `turns` begins with the turn of that step, and of the stream's next one.
        """
        run, (ramps, recorded_step) = self._run_at(epoch, sample), self.at(epoch, sample)
        step = schedule.step_of(turns[0])
        is_same = _values(ramps, recorded_step) == _values(schedule.ramps, step)
        if run is None and is_same and not whole_steps:
            return False
        if run and is_same and (run["size"], run["whole_steps"]) == (size, whole_steps):
            return False
        stride = schedule.step_of(turns[1]) - step
        new = Run(
            epoch=epoch,
            samples=sample,
            step=step,
            stride=stride,
            size=size,
            ramps=schedule.points,
            whole_steps=whole_steps,
        )
        self.runs = [*(run for run in self.runs if (run["epoch"], run["samples"]) < (epoch, sample)), new]
        return True


def _values(ramps: Mapping[str, Ramp], step: int) -> dict[str, tuple[float, bool]]:
    return {key: (ramp.at(step), ramp.is_whole) for key, ramp in ramps.items()}
