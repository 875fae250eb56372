import pytest

from sandbox import ask


@pytest.fixture(autouse=True)
def empty_queue():
    yield
    if own := ask("squeue", "-h", "-o", "%i").split():
        ask("scancel", *own)
