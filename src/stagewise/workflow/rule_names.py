"""The names that stand for several rules on the command line."""

from collections import defaultdict
from collections.abc import Sequence

from stagewise.config.names import safe_name
from stagewise.jobs.graph import Job
from stagewise.plan.stages import Stage


def rule_groups(jobs: Sequence[Job]) -> dict[str, list[str]]:
    """`train_small` stands for that rule of every variant, and `evaluate_curve_small` for that of every step."""
    groups = defaultdict(list)
    for job in jobs:
        names = {job.general_name_for(key.rpartition("/")[2]) for key in job.keys}  # equal stages are one job
        if job.kind == "evaluate" and isinstance(job.owner, Stage):
            names.add(f"evaluate_{safe_name(job.owner.evaluation_requests[job.argument].name)}_{job.owner.name}")
        for name in names:
            groups[name].append(job.rule)
    return groups


def jobs_of_steps(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """By a stage's training rule, the jobs that give steps of it. Training the stage again replaces those too."""
    training = [job for job in jobs if job.kind == "train" and isinstance(job.owner, Stage)]
    rules = {job.owner.fingerprint: job.rule for job in training}
    steps = defaultdict(list)
    for job in training:
        if isinstance(job.owner, Stage) and job.owner.whole_stage:
            steps[rules[job.owner.whole_stage]].append(job)
    return dict(steps)
