import pytest
import torch

from support.operations import SAMPLES
from support.routes import DEVICE


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=SAMPLES)
def draw(request):
    """Runs the test once for each operation. `draw(batch=, heads=)` makes a new `Sample` of it."""
    return request.param if callable(request.param) else SAMPLES[request.param]


@pytest.fixture
def sample(draw):
    return draw()


@pytest.fixture
def compiler():
    """Forgets what torch.compile has seen, so that the tests share neither graphs nor the limit on recompiles."""
    torch.compiler.reset()


@pytest.fixture
def much_memory():
    if torch.cuda.get_device_properties(DEVICE).total_memory < 32 << 30:
        pytest.skip("needs 32 GiB of GPU memory")
    yield
    torch.cuda.empty_cache()  # other workers share the GPU
