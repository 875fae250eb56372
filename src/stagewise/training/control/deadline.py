"""When to save and stop, so as to be done before a job's time limit."""

VARIABLE = "STAGEWISE_DEADLINE"
"""The time limit in seconds since 1970, from the launcher to the first rank."""

_SLACK_SECONDS = 10
_SAFETY = 1.5


class Deadline:
    """Estimates from the steps and saves so far how much time a last save needs."""

    def __init__(self, end: float, now: float) -> None:
        self.end = end
        self.halfway = (now + end) / 2
        self.last: float | None = None  # when the last step or save ended
        self.usual_step = 0.0  # these three are seconds
        self.longest_step = 0.0
        self.save: float | None = None

    def note_step(self, now: float) -> None:
        """Time the step that ends now. The first one is left out, as it may include compiling."""
        if self.last is not None:
            seconds = now - self.last
            self.longest_step = max(self.longest_step, seconds)  # with a validation, say
            self.usual_step = 0.9 * self.usual_step + 0.1 * seconds if self.usual_step else seconds
        self.last = now

    def note_save(self, began: float, now: float, in_background: float = 0) -> None:
        """Time a save. A write in the background counts twice, as a last save may first have to wait for one."""
        self.save = max(self.save or 0, now - began + 2 * in_background)
        self.last = now

    def wants_trial_save(self, now: float) -> bool:
        """Whether to save now, only to learn how long that takes."""
        return self.save is None and now >= self.halfway

    def is_near(self, now: float) -> bool:
        """Whether to save and stop now. Several processes take one more step to agree, and either step may be long."""
        needed = self.longest_step + self.usual_step + (self.save or 0)
        return now + _SLACK_SECONDS + _SAFETY * needed >= self.end
