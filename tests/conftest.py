"""What every test shares: Triton's interpreter where there is no GPU, and settings that are the test's own."""

import os
from importlib.util import find_spec

import pytest
import torch

HAS_GPU = torch.cuda.is_available()


def pytest_configure() -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores
    if not HAS_GPU and find_spec("triton"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so it is set before tests are collected
        from support import interpreter

        interpreter.patch()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> None:
    """Hides the developer's overrides from the test, and their routes.toml from its writes."""
    for name in [name for name in os.environ if name.startswith("TILEWAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
