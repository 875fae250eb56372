from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagewise.data import orders
from stagewise.data.seeds import derive_seed


@given(size=st.integers(1, 20_000), key=st.integers(0, 2**64 - 1), cut=st.floats(0, 1))
def test_a_shuffle_holds_each_sample_once_however_it_is_cut(size, key, cut):
    at = int(cut * size)
    whole = orders.shuffled(size, key, 0, size)
    assert sorted(whole) == list(range(size))
    assert orders.shuffled(size, key, 0, at) + orders.shuffled(size, key, at, size) == whole


@pytest.mark.slow
def test_each_epoch_is_shuffled_anew_and_evenly():
    firsts = Counter(orders.Shuffled(range(10)).take(1, epoch, 0, 1)[0] for epoch in range(2000))
    assert all(150 < firsts[index] < 250 for index in range(10))


def test_a_stretch_of_a_huge_dataset_needs_no_list_of_all():
    assert len(set(orders.shuffled(10**15, 1, 10**14, 10**14 + 64))) == 64


def test_samples_are_drawn_as_often_as_their_weights_say():
    counts = Counter(orders.Drawn([1, 0, 3], 8000).take(1, 0, 0, 8000))
    assert (counts[1], counts[2] / 8000) == (0, pytest.approx(0.75, abs=0.02))


def test_a_mix_keeps_its_shares_and_repeats_only_after_a_whole_pass():
    mix = orders.Interleaved([60, 5], [3, 1], 40)
    counts = Counter(mix.take(1, 0, 0, 40) + mix.take(1, 1, 0, 40))
    assert counts == {**dict.fromkeys(range(60), 1), **dict.fromkeys(range(60, 65), 4)}


def test_the_order_is_that_of_every_release():
    """An unfinished stage that is resumed after an upgrade must go on with the same samples."""
    assert [derive_seed(0, "order", 0), *orders.Shuffled(range(1000)).take(5, 2, 0, 4)] == [
        4188667365335418757,
        696,
        621,
        914,
        310,
    ]
