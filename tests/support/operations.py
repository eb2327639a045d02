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
OF_LENGTH = vsa.OF_LENGTH | attention.OF_LENGTH | qat.OF_LENGTH | vdn_window.OF_LENGTH
LARGE = vsa.LARGE | attention.LARGE | qat.LARGE


def on_their_routes(names, is_wanted=lambda _: True):
    """Runs a test for each operation's `name` on each `route` in its record, those that it alone has included."""
    pairs = [on(route.name, name) for name in names for route in operations()[name].routes if is_wanted(route)]
    return pytest.mark.parametrize(("name", "route"), pairs, indirect=["route"])


def function_of(name):
    return getattr(tileway if name in tileway.__all__ else tileway.vdn, name)


def _taking(parameter):
    return {name for name in SAMPLES if parameter in signature(function_of(name)).parameters}


def among(names, *forms):
    draws = [heavy(name) if name in vdn_branch.SAMPLES else name for name in SAMPLES if name in names]
    return pytest.mark.parametrize("draw", [*draws, *forms], indirect=True)


def in_int8(sample):
    return replace(sample.given(precision="int8"), is_differentiable=False)


def form(name, label, draw, mark=pytest.mark.heavy):
    """A `draw` of an operation with options that take other kernels, or other paths through them."""
    return pytest.param(draw, marks=[mark, pytest.mark.operation(name)], id=label)


def _int8_draw(name):
    """Triton has no 8-bit products, so its interpreter would only repeat the call in full precision."""
    return form(name, f"{name}_in_int8", lambda **shape: in_int8(SAMPLES[name](**shape)))


def _sparse_draw(precision, mark=pytest.mark.heavy):
    def draw(**shape):
        return attention.sparse_with_everything(**shape).given(precision=precision)

    return form("attention", f"sparse_attention_in_{precision}", draw, mark)


WITH_PRECISION = sorted(_taking("precision"))
WITHOUT_CUBINS = {name for name in SAMPLES if not any(route.cubins for route in operations()[name].routes)}
_TRAINED = {name for name in SAMPLES if torch._C._dispatch_has_kernel_for_dispatch_key(f"tileway::{name}", "Autograd")}

INT8 = {name: _int8_draw(name) for name in WITH_PRECISION}
_SPARSE = _sparse_draw("full")
_LOSSY = *INT8.values(), _SPARSE, _sparse_draw("int8", pytest.mark.gpu)
_WRITE = form("decode_attention", "decode_attention_with_a_write", decode.writing)

# Each narrows a test's `draw` and `sample` fixtures.
attentions = among(_taking("scale"))
trained_attentions = among(_taking("scale") & _TRAINED)
exact_attentions = among(_taking("scale") - {"qat_attention", "draft_attention"})  # those follow a recurrence
differentiable = among(_TRAINED)
# The linear branch has limits of its own and many kernels to compile, so it has its own versions of some tests.
TRAINED_BUT_THE_BRANCH = _TRAINED - vdn_branch.SAMPLES.keys()
differentiable_but_the_branch = among(TRAINED_BUT_THE_BRANCH)
_INFERENCE_ONLY = SAMPLES.keys() - _TRAINED - {"topk_mask"}  # which detaches its input
in_one_launch = among(_INFERENCE_ONLY - attention.SAMPLES.keys())  # a key mask first becomes a table
with_out = among(_taking("out"))
with_cubins = among(SAMPLES.keys() - WITHOUT_CUBINS)

# These widen them, for a test that does not judge accuracy. Only `in_each_precision` leaves every input unwritten.
in_each_precision = pytest.mark.parametrize("draw", [*SAMPLES, *_LOSSY], indirect=True)
in_every_form = pytest.mark.parametrize("draw", [*SAMPLES, *_LOSSY, _WRITE], indirect=True)
attentions_in_each_precision = among(_taking("scale"), *_LOSSY)
inference_only = among(_INFERENCE_ONLY, *_LOSSY, _WRITE)
in_every_form_of_triton = among(SAMPLES, _SPARSE, _WRITE)
in_every_form_of_cubins = among(SAMPLES.keys() - WITHOUT_CUBINS, *INT8.values(), _SPARSE, _sparse_draw("int8"), _WRITE)
