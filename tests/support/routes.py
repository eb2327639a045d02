"""The routes that this machine can run, the device that they run on, and which tests run on which."""

from importlib.util import find_spec

import pytest
import torch

from tileway.ops.block_sparse.sm90 import trios
from tileway.routing import operations
from tileway.runtime import manifest

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
CHIPS = ("sm80", "sm90", "sm100", "sm120")

_CAPABILITY = torch.cuda.get_device_capability(DEVICE) if HAS_GPU else None
IS_HOPPER = _CAPABILITY == (9, 0)
_HAS_CUBINS = any(_CAPABILITY in capabilities for capabilities in manifest.CHIPS.values())
_PRESENT = {
    **dict.fromkeys(("cubin", "cubin_portable"), _HAS_CUBINS),
    **dict.fromkeys(("triton", "triton_long"), find_spec("triton") is not None),
    **dict.fromkeys(("reference", "auto"), True),
}

# The operation of the tests at a path. A test's parameter or its `operation` mark may name another.
_OPERATION_AT = {
    "tests/ops/attention/": "attention",
    "tests/ops/vsa/": "vsa",
    "tests/ops/block_sparse/": "block_sparse_attention",
    "tests/ops/vdn/window/": "window_attention",
    "tests/ops/qat/": "qat_attention",
    "tests/integrations/fastvideo/test_sparse.py": "block_sparse_attention",
}


def with_portable(*names):
    """Hopper alone has other kernels for `cubin_portable` than for `cubin`, its default, so only it runs both."""
    return (*names, "cubin_portable") if IS_HOPPER and {"cubin", "auto"} & set(names) else names


# Only `qat_attention` has `triton_long`, so a test asks for it by name.
ROUTES = with_portable(*(name for name in ("cubin", "triton", "reference") if _PRESENT[name]))


def on(route, *values):
    """A set of parameters that ends in the `route` fixture's. It is skipped where the machine lacks that route."""
    absent = pytest.mark.skipif(not _PRESENT[route], reason="this machine cannot run the route")
    return pytest.param(*values, route, marks=[pytest.mark.forces(route), absent])


def only(*names):
    """Narrows a test's `route` fixture to these routes. `cubin_portable` comes with `cubin` and with "auto"."""
    return pytest.mark.parametrize("route", [on(name) for name in with_portable(*names)], indirect=True)


fast_routes = only("cubin", "triton")
# For tests of many shapes: on a GPU, Triton would take seconds to compile each.
uncompiled_routes = only("cubin" if HAS_GPU else "triton", "reference")


def is_pointless(item):
    """Whether a test forces a route that its operation does not have on this GPU.

    An operation without `cubin_portable` would pass over it and repeat its `cubin` test.
    """
    forced = {route for mark in item.iter_markers("forces") for route in mark.args}
    if "cubin_portable" in forced:
        name = _operation_of(item)
        return name is None or all(route.name != "cubin_portable" for route in operations()[name].routes)
    return "cubin" in forced and HAS_GPU and not IS_HOPPER and _operation_of(item) == "qat_attention"


def _operation_of(item):
    names = [
        *(mark.args[0] for mark in item.iter_markers("operation")),
        *(value for value in item.callspec.params.values() if isinstance(value, str) and value in operations()),
        *(name for path, name in _OPERATION_AT.items() if item.nodeid.startswith(path)),
    ]
    return names[0] if names else None


def add_in_one_order(monkeypatch):
    """Has Hopper's 16-bit forward run matched trios at any size, so that a sample's bits do not depend on its batch."""
    for threshold in ("PAIR_WAVES", "MATCHED_PAIRS"):
        monkeypatch.setattr(trios, threshold, 0)


def schedule_as_large(monkeypatch):
    """Has Hopper's 16-bit forward run on tiles of 64 as in a large launch: in trios, matched, staggered and paced."""
    add_in_one_order(monkeypatch)
    for threshold in ("STAGGERED_BYTES", "STAGGERED_WAVES", "PACED_BYTES"):
        monkeypatch.setattr(trios, threshold, 0)


def heavy(*values, **options):
    """A set of parameters that the interpreter leaves out."""
    return pytest.param(*values, marks=pytest.mark.heavy, **options)
