"""How often an order has given each sample is computed, and must agree with counting."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.data.member_orders import GivenInPasses, GivenInQuotas, MemberOrder
from stagewise.data.orders import Interleaved

SIZES = st.lists(st.integers(1, 40), min_size=2, max_size=3)


@settings(max_examples=30)
@given(SIZES, st.integers(1, 90), st.integers(0, 3), st.integers(0, 4), st.floats(0, 1), st.integers(0, 200))
def test_a_member_continues_with_the_samples_that_it_has_given_least(sizes, count, first_epoch, epochs, part, more):
    order, position = Interleaved(sizes, range(1, len(sizes) + 1), count), round(part * count)
    epoch = first_epoch + epochs
    taken = [index for one in range(first_epoch, epoch) for index in order.take(7, one, 0, count)]
    taken += order.take(7, epoch, 0, position) if position else []
    counts, size = Counter(index - sizes[0] for index in taken), sizes[1]
    before = GivenInQuotas(size, 7, 1, order.edges, first_epoch, epoch, position)
    everything = np.arange(size, dtype=np.uint64)
    assert before.counts(everything).tolist() == [counts[index] for index in range(size)]

    continued = MemberOrder(size, 8, [before])
    indices, cursor = continued.take(continued.start, more)
    again = MemberOrder(size, 9, [before, GivenInPasses(size, 1, {0: (8, cursor)})])
    for index in indices + again.take(again.start, 50)[0]:
        assert counts[index] == min(counts[other] for other in range(size))
        counts[index] += 1


def test_a_huge_member_is_not_listed():
    size = 10**12
    order = MemberOrder(size, 2, [GivenInPasses(size, 1, {0: (1, (3, size // 2))})])
    indices, _ = order.take(order.start, 100)
    assert order.earlier[0].counts(np.array(indices, dtype=np.uint64)).tolist() == [3] * 100
