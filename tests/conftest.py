import ctypes
import functools
import gc
import logging
import os
import platform

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from lightning.fabric.utilities import registry

import s3
from hub import local_hub
from stagewise.forking.starting import start_server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")
torch.set_num_threads(1)
registry.entry_points = functools.cache(registry.entry_points)  # each Trainer reads those of all packages


def pytest_configure():
    """One fork server for all runs, where each would start its own. tests/forking tries that."""
    of_pytest = ["CURRENT_TEST", "VERSION", "XDIST_TESTRUNUID", "XDIST_WORKER", "XDIST_WORKER_COUNT"]
    set_by_training = ["CUBLAS_WORKSPACE_CONFIG", "CRC32C_SW_MODE", "CUDA_DEVICE_ORDER"]
    set_by_imports = ["COLUMNS", "LINES", "KMP_INIT_AT_FORK"]  # of readline and scikit-learn
    unread = ["PATH", *s3.VARIABLES, *set_by_training, *set_by_imports, *(f"PYTEST_{name}" for name in of_pytest)]
    start_server(unread, ["stagewise.training.parallel.fsdp.strategy", "stagewise.training.state.shard_writer"])


def pytest_collection_finish():
    """Spares the garbage collector all that has been imported."""
    gc.freeze()


def pytest_runtest_logfinish():
    """Frees what the test has left. Each stage forks this process, which takes longer the more memory it holds."""
    gc.collect()
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, caplog):
    """Each test works in an empty folder of its own."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "stagewise")
    yield tmp_path
    for name in [name for name in os.environ if name.startswith("STAGEWISE_SECRET_")]:  # which reading a config sets
        del os.environ[name]


@pytest.fixture
def hub(monkeypatch, project):
    with local_hub(monkeypatch, project / "hub-cache") as server:
        yield server


@pytest.fixture(autouse=True)
def own_logging():
    """A command points the library's log at its own terminal."""
    yield
    log = logging.getLogger("stagewise")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket on a real S3 server, which this process and its runs reach through a proxy."""
    from running import ENVIRONMENT

    with s3.new_bucket(s3_server) as made:
        for name, value in made.environment.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setitem(ENVIRONMENT, name, value)
        yield made
