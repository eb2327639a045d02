"""The linear branch under autograd's modes, with every tensor getting a gradient."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tileway
from support.routes import DEVICE, only
from support.tensors import assert_same
from support.vdn_branch import assert_within_limits, flat, prompt
from tileway.measure.families.vdn_branch.shapes import CONVS, with_convs
from tileway.ops.vdn.branch import arguments, ops
from tileway.ops.vdn.branch.interface import RULES

pytestmark = pytest.mark.usefixtures("route")
routes, reference = only("triton", "reference"), only("reference")
short = partial(flat, (5, 3, 5), radius=0)
both = pytest.mark.parametrize("make", [short, partial(prompt, batch=1)], ids=["linear_branch", "text_state"])


@reference
@both
@pytest.mark.parametrize("rule", RULES)
def test_gradcheck(make, rule):
    sample = make(dim=3, rule=rule).mapped(torch.Tensor.double).moved("cpu").tracked()

    def call(*values):
        return sample(**dict(zip(sample.inputs, values, strict=True)))

    assert torch.autograd.gradcheck(call, list(sample.inputs.values()), fast_mode=True)


@routes
@both
@pytest.mark.heavy
def test_checkpointing_and_a_second_backward_give_the_same_bits(make):
    sample = make()
    expected, tracked = sample.results(), sample.tracked()
    out = checkpoint(tracked, use_reentrant=False)
    for _ in range(2):
        gradients = torch.autograd.grad(out, list(tracked.inputs.values()), out.detach().cos(), retain_graph=True)
        assert_same(gradients, [expected[f"d{name}"] for name in sample.inputs])


@only("triton")
@pytest.mark.heavy
@pytest.mark.parametrize(("first", "second"), [("triton", "reference"), ("reference", "triton")])
def test_one_routes_backward_takes_what_another_saved(first, second):
    def forward_on_first(**inputs):
        with tileway.use_route(first):
            return checkpoint(sample.function, **inputs, use_reentrant=False)

    sample = short()
    with tileway.use_route(second):
        assert_within_limits(sample.wrapped(lambda _: forward_on_first))


@reference
def test_a_graph_exported_for_inference_saves_nothing_and_still_has_gradients():
    def exported(**given):
        inputs, settings = with_convs(arguments.linear_branch, **given)
        out, *saved = ops.linear_branch(*inputs, *settings, False, tileway.routing.forced())
        assert [x.numel() for x in saved] == [0] * 4
        return out

    sample = short()
    assert_same(sample.wrapped(lambda _: exported).results(), sample.results())


@reference
@pytest.mark.usefixtures("compiler")
def test_one_dynamic_graph_serves_other_videos():
    compiled = torch.compile(short().function, fullgraph=True, backend="aot_eager", dynamic=True)
    for grid, stance in (((6, 3, 5), "default"), ((9, 4, 7), "fail_on_recompile")):
        sample = flat(grid)
        with torch.compiler.set_stance(stance):
            assert_same(sample.wrapped(lambda _: compiled).results(), sample.results())


@reference
def test_one_tensor_alone_may_want_a_gradient():
    sample = short()
    expected = sample.results(torch.ones_like)
    for name, x in sample.inputs.items():
        leaf = x.detach().requires_grad_()
        sample(**{name: leaf}).sum().backward()
        assert_same(leaf.grad, expected[f"d{name}"])


@reference
@both
def test_autocast_casts_the_activations_alone(make):
    sample = make(dtype=torch.float32)
    cast = sample.given(**{name: x.bfloat16() for name, x in sample.inputs.items() if name in ("q", "k", "v", "gate")})
    expected = {name: x.float() if name != "out" else x for name, x in cast.results().items()}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same(sample.results(), expected)


@routes
@pytest.mark.heavy
def test_weights_of_other_types_get_gradients_of_those_types():
    sample = short()
    dtypes = dict.fromkeys([*CONVS, "norm_weight", "beta"], torch.float32) | {"text_state": torch.bfloat16}
    sample = sample.given(**{name: sample.inputs[name].to(dtype) for name, dtype in dtypes.items()})
    inputs, settings = with_convs(arguments.linear_branch, **sample.inputs, **sample.options)
    out, *saved = ops.linear_branch(*inputs, *settings, True, tileway.routing.forced())
    gradients = ops.linear_branch_backward(*inputs, *settings, out, *saved, tileway.routing.forced())
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs]  # autograd would hide another type by casting
    assert_within_limits(sample)
