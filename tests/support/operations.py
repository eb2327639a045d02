"""The operations that tests/ops/test_*.py hold to the common promises.

A new family adds its samples here. Which tests an operation then gets follows from its own records.
"""

from dataclasses import replace
from inspect import signature

import pytest
import torch

import tileway
from support import attention, decode, draft, qat, vdn_branch, vdn_stages, vdn_window, vsa
from support.routes import heavy, on
from tileway.routing import operations

FAMILIES = (vsa, attention, qat, decode, draft, vdn_window, vdn_branch, vdn_stages)
SAMPLES = {name: draw for family in FAMILIES for name, draw in family.SAMPLES.items()}
OF_LENGTH = vsa.OF_LENGTH | attention.OF_LENGTH | qat.OF_LENGTH
LARGE = vsa.LARGE | attention.LARGE | qat.LARGE


def on_their_routes(names, is_wanted=lambda _: True):
    """Runs a test for each operation's `name` on each `route` in its record, those that it alone has included."""
    pairs = [on(route.name, name) for name in names for route in operations()[name].routes if is_wanted(route)]
    return pytest.mark.parametrize(("name", "route"), pairs, indirect=["route"])


def function_of(name):
    return getattr(tileway if name in tileway.__all__ else tileway.vdn, name)


def _taking(parameter):
    return {name for name in SAMPLES if parameter in signature(function_of(name)).parameters}


def _among(names):
    draws = [heavy(name) if name in vdn_branch.SAMPLES else name for name in SAMPLES if name in names]
    return pytest.mark.parametrize("draw", draws, indirect=True)


def in_int8(sample):
    return replace(sample.given(precision="int8"), is_differentiable=False)


def _int8_draw(name):
    """Triton has no 8-bit products, so its interpreter would only repeat the call in full precision."""
    marks = pytest.mark.heavy, pytest.mark.operation(name)
    return pytest.param(lambda **shape: in_int8(SAMPLES[name](**shape)), marks=marks, id=f"{name}_in_int8")


def _sparse_draw(precision, mark):
    def draw(**shape):
        return attention.sparse_with_everything(**shape).given(precision=precision)

    return pytest.param(draw, marks=[mark, pytest.mark.operation("attention")], id=f"sparse_attention_in_{precision}")


WITH_PRECISION = sorted(_taking("precision"))
WITHOUT_CUBINS = {name for name in SAMPLES if not any(route.cubins for route in operations()[name].routes)}
_TRAINED = {name for name in SAMPLES if torch._C._dispatch_has_kernel_for_dispatch_key(f"tileway::{name}", "Autograd")}

# Each narrows a test's `draw` and `sample` fixtures.
attentions = _among(_taking("scale"))
trained_attentions = _among(_taking("scale") & _TRAINED)
exact_attentions = _among(_taking("scale") - {"qat_attention", "draft_attention"})  # those follow a recurrence
differentiable = _among(_TRAINED)
# The linear branch has limits of its own and many kernels to compile, so it has its own versions of some tests.
differentiable_but_the_branch = _among(_TRAINED - vdn_branch.SAMPLES.keys())
_INFERENCE_ONLY = SAMPLES.keys() - _TRAINED - {"topk_mask"}  # which detaches its input
inference_only = _among(_INFERENCE_ONLY)
in_one_launch = _among(_INFERENCE_ONLY - attention.SAMPLES.keys())  # a key mask first becomes a table
with_out = _among(_taking("out"))
with_cubins = _among(SAMPLES.keys() - WITHOUT_CUBINS)

# This widens them, for a test that does not judge accuracy.
_SPARSE = _sparse_draw("full", pytest.mark.heavy), _sparse_draw("int8", pytest.mark.gpu)
in_each_precision = pytest.mark.parametrize(
    "draw", [*SAMPLES, *map(_int8_draw, WITH_PRECISION), *_SPARSE], indirect=True
)
