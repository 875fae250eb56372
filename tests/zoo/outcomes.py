"""What became of each subject, as a file that grows by a line and as a table of counts."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field

VERDICTS = ("passed", "refused", "skipped", "failed")
_LEAST_PASSED = 0.95  # of the subjects that could be built


@dataclass
class Outcome:
    verdict: str
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    seconds: float = 0  # of CPU time

    def line(self, subject):
        return f"{self.verdict:8}{subject} ({self.seconds:.1f} s) {'; '.join(filter(None, [self.reason, *self.notes]))}"


def read_outcomes(file):
    """By subject, the newest one."""
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return {line.pop("subject"): Outcome(**line) for line in lines}


def append_outcome(file, subject, outcome):
    with file.open("a") as opened:
        print(json.dumps({"subject": subject, **asdict(outcome)}), file=opened)


def summary(outcomes):
    counts = {}
    for subject, outcome in outcomes.items():
        counts.setdefault(subject.partition("/")[0], Counter())[outcome.verdict] += 1
    counts["all"] = sum(counts.values(), Counter())
    notes = Counter(note.partition(":")[0] for outcome in outcomes.values() for note in outcome.notes)
    return "\n".join(
        [
            " " * 12 + "".join(f"{verdict:>9}" for verdict in VERDICTS),
            *(f"{family:12}" + "".join(f"{row[verdict]:9}" for verdict in VERDICTS) for family, row in counts.items()),
            *(f"{count:5} {note}" for note, count in notes.most_common()),
        ]
    )


def is_good(outcomes, *, is_whole):
    """Nothing has failed. In the whole zoo, also few are refused; a sample is too small to tell."""
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    few_refused = counts["passed"] >= _LEAST_PASSED * (counts["passed"] + counts["refused"])
    return counts["passed"] + counts["refused"] > 0 and not counts["failed"] and (few_refused or not is_whole)
