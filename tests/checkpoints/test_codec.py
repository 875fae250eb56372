import argparse
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from stagewise.checkpoints.codec import NotPortable, decode, encode


@pytest.mark.parametrize(
    "value",
    [
        np.int32(3),
        np.arange(6, dtype=np.uint16).reshape(2, 3),
        deque([1, (2, None)], 3),
        defaultdict(list, {1: [2]}),
        Counter("aab"),
        {1, 2},
        Path("a b"),
        argparse.Namespace(lr=0.1),
        7**3000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_state_comes_back_through_the_safe_reader(value):
    torch.save(encode({"value": value}), "file")
    found = decode(torch.load("file", weights_only=True))["value"]
    assert type(found) is type(value)
    assert np.all(found == value)


def test_an_object_that_would_need_code_to_read_is_refused():
    with pytest.raises(NotPortable, match=r"state\['a'\]\[0\] is a builtins.object"):
        encode({"a": [object()]}, "state")
