"""What every test shares: the `route` fixture, Triton's interpreter where there is no GPU, and clean settings."""

import gc
import os
from collections.abc import Iterator
from importlib.util import find_spec

import pytest
import torch

import tileway
from support.routes import HAS_GPU, ROUTES, is_pointless, on
from tileway.ops import plans


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--all-chips", action="store_true", help="compile the Triton kernels for every chip, not just one")
    parser.addoption("--calls", type=int, help="tests/stress: so many random calls of each family, not just a few")
    parser.addoption("--route", choices=ROUTES, help="tests/stress: force this route")
    parser.addoption("--seed", type=int, default=0, help="tests/stress: the seed of each operation's first call")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "heavy: too slow for Triton's interpreter, so only there it is skipped")
    config.addinivalue_line("markers", "forces(*routes): the routes that a set of parameters runs on")
    config.addinivalue_line("markers", "operation(name): what a test runs, if its path and parameters do not say")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or the deterministic mode refuses every matmul
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores
    if not HAS_GPU and find_spec("triton"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so it is set before tests are collected
        from support import interpreter

        interpreter.patch()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if is_pointless(item)])
    items[:] = [item for item in items if not is_pointless(item)]


def pytest_collection_finish() -> None:
    gc.freeze()  # Otherwise each full collection walks all that torch and the hosts have imported, for half a second.


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> None:
    """Hides the developer's overrides from the test, and their routes.toml from its writes."""
    plans.forget()  # The test before may have made them with other constants.
    for name in [name for name in os.environ if name.startswith(("TILEWAY_", "FASTVIDEO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


@pytest.fixture(params=[on(name) for name in ROUTES])
def route(request: pytest.FixtureRequest) -> Iterator[str]:
    """Runs the test once on each route that the machine has, forced. Its tensors belong on `support.routes.DEVICE`."""
    if request.param.startswith("triton") and not HAS_GPU and request.node.get_closest_marker("heavy"):
        pytest.skip("too slow for Triton's interpreter")
    with tileway.use_route(request.param):
        yield request.param


@pytest.fixture
def deterministic() -> Iterator[None]:
    """Makes backward passes repeatable. PyTorch then also fills new tensors with NaN, so an unwritten row shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
