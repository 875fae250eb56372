"""`make zoo`. The folder keeps the outcomes, and the files of each subject that has not passed."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from zoo.outcomes import append_outcome, is_good, read_outcomes, summary

parser = argparse.ArgumentParser(prog="python -m zoo")
parser.add_argument("patterns", nargs="*", default=["*"], help="such as causal/llama or 'peft/*'")
parser.add_argument("--sample", type=int, help="take only so many of them")
parser.add_argument("--seed", type=int, default=0, help="of the sample")
parser.add_argument("--resume", action="store_true", help="keep the outcomes that the folder has")
parser.add_argument("--folder", type=Path, default=Path("results/_zoo"))
given = parser.parse_args()

os.environ.update(HF_HUB_OFFLINE="1", HF_DEACTIVATE_ASYNC_LOAD="1", OMP_NUM_THREADS="1")
from zoo import subjects  # noqa: E402 (the libraries read the environment as they are imported)

chosen = subjects.matching(given.patterns)
if given.sample:
    chosen = subjects.sample(chosen, given.sample, given.seed)
root = given.folder.resolve()
file = root / "outcomes.jsonl"
outcomes = read_outcomes(file) if given.resume else {}
if missing := [subject for subject in chosen if subject not in outcomes]:
    subjects.warm_up()
for subject in missing:
    shutil.rmtree(root / subject, ignore_errors=True)
    outcomes[subject] = outcome = subjects.examine(subject, root / subject)
    append_outcome(file, subject, outcome)
    print(outcome.line(subject), flush=True)
    if outcome.verdict == "passed":
        shutil.rmtree(root / subject)

outcomes = {subject: outcomes[subject] for subject in chosen}
print(summary(outcomes))
for subject, outcome in outcomes.items():
    if outcome.verdict == "failed":
        print(f"{outcome.line(subject)}\n        see {root / subject / 'log.txt'}")
sys.exit(0 if is_good(outcomes, is_whole=chosen == subjects.matching(["*"])) else 1)
