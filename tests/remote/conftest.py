import pytest


@pytest.fixture
def remote(project):
    """A folder as the remote. The machines are folders beside it."""
    return project / "remote"
