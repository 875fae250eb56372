"""Batches of chosen samples, which the check of the division compares."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from harness import config, plan
from stagewise import Combine, Mix
from stagewise.data.data_sources import as_source
from stagewise.data.loading.training_data import TrainingData
from stagewise.data.position import DataPosition
from stagewise.data.ramped_data import DataSchedule

ALONE = SimpleNamespace(rank=0, accelerator="cpu", as_single_process=nullcontext, gather=lambda value: [value])


class Counting(IterableDataset):
    def __init__(self):
        self.given = 0

    def __iter__(self):
        while True:
            self.given += 1
            yield self.given - 1


def batches_of(provided, *groups):
    settings, source = plan(config()).stages[0].settings, as_source(provided, shuffle=False)
    return TrainingData(
        settings, lambda epoch: source, DataPosition.start_of(0, 0), ALONE, DataSchedule({})
    ).trial_batches(groups)


@pytest.mark.parametrize("provided", [torch.arange(20), Counting(), Mix([Counting()], [1])])
def test_each_group_becomes_a_batch_of_those_samples(provided):
    batches = batches_of(provided, ([0, 1, 2], 0), ([3, 0], 0))
    assert [batch.tolist() for batch in batches] == [[0, 1, 2], [3, 0]]


def test_the_data_and_the_generators_stay_as_they_were():
    stream, before = Counting(), torch.get_rng_state()
    assert batches_of(stream, ([5], 0))
    assert stream.given == 0
    assert torch.equal(before, torch.get_rng_state())


def test_combined_loaders_keep_the_ratio_of_their_batch_sizes():
    loaders = {"few": DataLoader(range(20), batch_size=2), "many": DataLoader(range(40), batch_size=4)}
    (batch,) = batches_of(Combine(loaders), ([0, 2], 0))
    assert (batch["few"].tolist(), batch["many"].tolist()) == ([0, 2], [0, 1, 4, 5])


def test_collating_gets_copies_and_the_groups_seed():
    def add_noise(samples):
        return samples[0].add_(torch.rand(()))

    first, again, other = batches_of(DataLoader(torch.zeros(20), 8, collate_fn=add_noise), ([0], 1), ([0], 1), ([0], 2))
    assert first == again == torch.rand((), generator=torch.Generator().manual_seed(1))
    assert other != first


def test_a_loader_that_makes_its_own_batches_gives_none():
    assert batches_of(DataLoader(torch.zeros(20, 2), batch_size=None), ([0], 0)) is None
