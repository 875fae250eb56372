"""Runs a config's jobs in the test's own process, and compares results."""

import copy
import csv
import json
import logging
import pkgutil
import shutil
from contextlib import chdir
from pathlib import Path

import torch
import yaml
from typer.testing import CliRunner

import forks
import toys
from stagewise.cli.main import app
from stagewise.config.load import load_config
from stagewise.errors import Diverged
from stagewise.jobs import command_line
from stagewise.jobs.choosing import make_choice
from stagewise.jobs.graph import jobs_of
from stagewise.jobs.kinds import KINDS, TASK_KINDS
from stagewise.jobs.output_links import link_results
from stagewise.launch.processes import Outcome
from stagewise.launch.signals import on_stop_signal
from stagewise.launch.training_job import attempt, train_stage
from stagewise.plan.tasks import Task
from stagewise.store.folders import Store
from stagewise.store.job_context import JobContext, TaskContext
from stagewise.store.plans import save_plan
from stagewise.training.control.interruptions import Interrupted, StopRequest
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.runner import run_stage
from stagewise.workflow.planning import outlook_for, read_plan
from toys import Crash

STORE = Store()
SHARED = {
    "name": "toy",
    "model": {"_target_": "toys.Net"},
    "data": {"_target_": "toys.Points"},
    "loader": {"batch_size": 8},
    "loss": {"_target_": "torch.nn.CrossEntropyLoss"},
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.01},
    "callbacks": [{"_target_": "toys.Journal"}, {"_target_": "toys.Saboteur"}],
    "trainer": {"log_every_steps": 1},
    "stages": [{"name": "a", "steps": 12}],
}
OWN = {**SHARED, "model": {"_target_": "toys.Algorithm", "cfg": {"lr": 0.01}}, "loss": None, "optimizer": None}
ACCURACY = {"accuracy": {"_target_": "torchmetrics.Accuracy", "task": "multiclass", "num_classes": 3}}


def scheduler(name, **arguments):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **arguments}


def config(base=SHARED, **sections):
    """Sections replace the base's, but for `loader` and `trainer`, which are extended."""
    merged = {key: {**base[key], **sections[key]} for key in ("loader", "trainer") if key in sections}
    return copy.deepcopy({**base, **sections, **merged})


def write(settings, path="config/config.yaml"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = settings if isinstance(settings, str) else yaml.safe_dump(settings, sort_keys=False)
    Path(path).write_text(text, encoding="utf-8")


def plan(settings):
    write(settings)
    return read_plan(STORE)


def job_of(kind, stage, argument="", **options):
    output = KINDS[kind].output(STORE.folder(stage.fingerprint), stage, argument)
    return JobContext(STORE, stage, output, argument, **options)


def run_job(kind, owner, argument=""):
    if isinstance(owner, Task):
        spec = TASK_KINDS[kind]
        output = spec.output(STORE.folder(owner.fingerprint), owner, argument)
        pkgutil.resolve_name(spec.function)(TaskContext(STORE, owner, output, argument))
    else:
        command_line.run_job(kind, job_of(kind, owner, argument))


def run_training_job(made, stage, **options):
    """Train in processes of their own, and return the exit status."""
    return train_stage(job_of("train", stage, plan_file=save_plan(STORE, made), **options))


def prepare(stage):
    for kind in ("fetch", "fit"):
        for argument in KINDS[kind].arguments(stage):
            run_job(kind, stage, argument)


def train_here(stage, **options):
    def run(lock):
        stop = StopRequest()
        with on_stop_signal(stop.request):
            try:
                run_stage(STORE, stage, ProcessGroup.alone(stage.settings), stop, **options)
            except Interrupted:
                return Outcome(interrupted=True)
        return Outcome()

    return attempt(STORE.folder(stage.fingerprint), stage, run)


def train(settings, **options):
    """Train every unfinished stage, and return the last one's folder."""
    made = plan(settings)
    link_results(STORE, made)
    for stage in made.trained:
        prepare(stage)
        if train_here(stage, **options).interrupted:
            break
    return STORE.folder(made.stages[-1].fingerprint)


def run_all(settings):
    """All jobs of a plain run whose outputs are missing, each after its inputs. Returns their rules."""
    write(settings)
    loaded, ran = load_config(), []
    while True:
        made = outlook_for(STORE, loaded).plan
        link_results(STORE, made)
        of_phase = _run_phase(made)
        ran += of_phase
        link_results(STORE, made)
        if not (of_phase and made.places):
            return ran


def _run_phase(made):
    jobs, ran, diverged = {job.output: job for job in jobs_of(STORE, made)}, [], set()
    for choice in made.choices:
        if not STORE.choice_file(choice).exists():
            make_choice(STORE, made, choice.rule)
            ran.append(choice.rule)

    def make(job):
        if job.output.exists():
            return True
        if job in diverged or not all(make(jobs[file]) for file in (*job.needs, *job.waits_for)):
            return False
        ran.append(job.rule)
        try:
            if job.kind == "train" and job.owner.settings.resources.world_size > 1:
                attempt(job.folder, job.owner, lambda lock: forks.train(job.owner))
            elif job.kind == "train":
                train_here(job.owner)
            else:
                run_job(job.kind, job.owner, job.argument)
        except Diverged:
            if not job.owner.may_diverge:
                raise
        if job.kind == "train" and job.folder.record().diverged:
            diverged.add(job)
        return job not in diverged

    for job in jobs.values():
        if job.is_target:
            make(job)
    return ran


def launch(settings):
    """The same in processes of their own, as a job does it."""
    made = plan(settings)
    link_results(STORE, made)
    for file in Path(toys.__file__).parent.glob("*.py"):
        shutil.copy(file, file.name)
    for stage in made.trained:
        prepare(stage)
        if run_training_job(made, stage):
            break
    return STORE.folder(made.stages[-1].fingerprint)


def train_on(processes, settings, **trainer):
    """Train every unfinished stage on so many processes. They are forks, which start at once."""
    chosen = config(settings, resources={"processes": processes}, trainer=trainer)
    made = plan(chosen)
    link_results(STORE, made)
    for stage in made.trained:
        prepare(stage)
        folder = STORE.folder(stage.fingerprint)
        attempt(folder, stage, lambda lock, stage=stage: forks.train(stage))
        if folder.record().state != "done":
            break
    return folder


def train_through(settings, *troubles):
    """Train, and start again after each trouble. Fails if one of them never struck."""
    Path("trouble").write_text("\n".join(troubles))
    for _ in range(len(troubles) + 1):
        try:
            folder = train(settings)
        except Crash:
            continue
        if folder.record().state == "done":
            break
    assert Path("trouble").read_text() == ""
    return folder


def stop_at(settings, step):
    """Train until a stop signal ends the stage at `step`."""
    Path("trouble").write_text(f"on_train_batch_start {step - 1} SIGTERM")
    return train(settings)


def elsewhere(name):
    """Work in another project folder, which shares no results with this one."""
    Path(name).mkdir(exist_ok=True)
    return chdir(name)


def uninterrupted(settings, run=train):
    with elsewhere("uninterrupted"):
        return result(run(settings).path)


def evaluate(settings, split="validation"):
    folder = train(settings)
    stage = plan(settings).stages[-1]
    run_job("convert", stage)
    run_job("test" if split == "test" else "validate", stage)
    return json.loads((folder.path / f"{split}.json").read_text())


def load(path):
    return torch.load(Path(path) / "checkpoint.ckpt", weights_only=True)


def rows(path):
    with (Path(path) / "metrics.csv").open(encoding="utf-8") as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def result(path):
    """All of a stage that an interruption must not change."""
    checkpoint = load(path)
    keys = ("state_dict", "optimizer_states", "lr_schedulers", "callbacks", "epoch", "global_step", "MixedPrecision")
    return {**{key: bits(checkpoint.get(key)) for key in (*keys, "ema_state_dict")}, "rows": rows(path)}


def bits(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), list(value.shape), value.cpu().contiguous().reshape(-1).view(torch.uint8).tolist()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, list | tuple) else value


def journal(path, *hooks):
    entries = load(path)["callbacks"]["Journal"]["entries"]
    return [entry for entry in entries if not hooks or entry[0] in hooks]


def command(*words, ok=True):
    """The `stagewise` command's output."""
    done = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    log = logging.getLogger("stagewise")
    log.handlers, log.propagate = [], True  # back from the command's terminal to caplog
    assert (done.exit_code == 0) == ok, done.output
    return done.output
