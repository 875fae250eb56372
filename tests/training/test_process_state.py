import logging
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import config, evaluate, train
from toys import Crash

DEMANDING = config(trainer={"deterministic": True, "matmul_precision": "medium"})


def process_state():
    return {
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "filters": list(warnings.filters),
        "level": logging.getLogger("lightning.pytorch").level,
    }


def test_training_and_evaluation_leave_the_process_as_they_found_it():
    before = process_state()
    evaluate(DEMANDING)
    assert process_state() == before


def test_so_does_a_stage_that_fails():
    Path("trouble").write_text("on_train_batch_start 3 crash")
    before = process_state()
    with pytest.raises(Crash):
        train(DEMANDING)
    assert process_state() == before
