import logging

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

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


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, caplog):
    """Each test works in an empty folder of its own."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "stagewise")
    return tmp_path
