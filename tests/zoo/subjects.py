"""The zoo's subjects, as `family/name`. The libraries themselves list the names."""

import fnmatch
import functools
import gc
import itertools
import random
import tempfile
from contextlib import chdir

import torch
import transformers
from lightning.fabric.utilities import registry

from zoo import architectures, ways
from zoo.isolation import isolated
from zoo.lightning_callbacks import CallbackCase
from zoo.optimizers import OptimizerCase, SchedulerCase
from zoo.peft_methods import PeftCase

FAMILIES = {
    "optimizer": OptimizerCase,
    "scheduler": SchedulerCase,
    "callback": CallbackCase,
    "peft": PeftCase,
    "image": architectures.ImageCase,
    "seq2seq": architectures.SequenceToSequenceCase,
    "masked": architectures.MaskedCase,
    "causal": architectures.CausalCase,
}


def matching(patterns):
    subjects = [f"{family}/{name}" for family, case_class in FAMILIES.items() for name in case_class.names()]
    for pattern in patterns:
        if not fnmatch.filter(subjects, pattern):
            raise SystemExit(f"No subject matches {pattern}. Try causal/llama, or 'peft/*'.")
    return [subject for subject in subjects if any(fnmatch.fnmatch(subject, pattern) for pattern in patterns)]


def sample(subjects, count, seed):
    """The families take turns, so that a small sample has some of each."""
    shuffled = random.Random(seed).sample(subjects, len(subjects))
    by_family = [[subject for subject in shuffled if subject.startswith(f"{family}/")] for family in reversed(FAMILIES)]
    return [subject for turn in itertools.zip_longest(*by_family) for subject in turn if subject][:count]


def warm_up():
    """Import and cache here what each fork would otherwise have to."""
    torch.set_num_threads(1)
    transformers.utils.logging.disable_progress_bar()
    registry.entry_points = functools.cache(registry.entry_points)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        ways.rehearse(PeftCase("LORA"))
    gc.collect()
    gc.freeze()


def examine(subject, folder):
    family, name = subject.split("/")
    return isolated(functools.partial(ways.examine, FAMILIES[family], name), folder)
