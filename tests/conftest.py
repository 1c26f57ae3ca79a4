import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Ranks on the streams of one process each need a hardware queue of their own.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def tuning_dir(tmp_path, monkeypatch):
    """Keeps the user's own tables out of the tests, and the tests out of them."""
    folder = tmp_path / "tuning"
    monkeypatch.setenv("CUTE_KERNELS_TUNING_DIR", str(folder))
    return folder
