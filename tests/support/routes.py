"""The routes that this machine can run, and the device that they run on."""

from importlib.util import find_spec

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
CHIPS = ("sm80", "sm90", "sm100", "sm120")

_PRESENT = {
    "cubin": HAS_GPU and torch.cuda.get_device_capability(DEVICE) == (9, 0),
    "triton": find_spec("triton") is not None,
    "reference": True,
}
ROUTES = tuple(name for name, is_present in _PRESENT.items() if is_present)
_PRESENT["triton_long"] = _PRESENT["triton"]  # only `qat_attention` has it, so a test asks for it by name


def on(route, *values):
    """A set of parameters that ends in the `route` fixture's. It is skipped where the machine lacks that route."""
    absent = pytest.mark.skip(reason="this machine cannot run the route")
    return pytest.param(*values, route, marks=() if _PRESENT[route] else absent)


def only(*names):
    """Narrows a test's `route` fixture to these routes."""
    return pytest.mark.parametrize("route", [on(name) for name in names], indirect=True)


fast_routes = only("cubin", "triton")
# For tests of many shapes: on a GPU, Triton would take seconds to compile each.
uncompiled_routes = only("cubin" if HAS_GPU else "triton", "reference")


def heavy(*values, **options):
    """A set of parameters that the interpreter leaves out."""
    return pytest.param(*values, marks=pytest.mark.heavy, **options)
