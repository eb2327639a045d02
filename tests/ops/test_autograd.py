"""Autograd's modes, checkpointing, autocast and repeatability."""

from functools import partial
from itertools import permutations

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tileway
from support.operations import (
    attentions,
    attentions_in_each_precision,
    differentiable,
    differentiable_but_the_branch,
    in_every_form,
    inference_only,
    trained_attentions,
)
from support.routes import DEVICE, ROUTES, only
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("deterministic")

PAIRS = [pytest.param(*pair, marks=pytest.mark.forces(*pair)) for pair in permutations(ROUTES, 2)]
pairs_of_routes = pytest.mark.parametrize(("first", "second"), PAIRS)


def checkpointed(function):
    return partial(checkpoint, function, use_reentrant=False)


def first_output(returned):
    return returned[0] if isinstance(returned, tuple) else returned


@pytest.mark.usefixtures("route")
@differentiable
def test_checkpointing_gives_the_same_bits(sample):
    assert_same(sample.wrapped(checkpointed).results(), sample.results())


@differentiable_but_the_branch
@pairs_of_routes
def test_a_checkpoint_recomputed_on_another_route(draw, first, second):
    sample = draw(batch=1, heads=1)

    def forward_on_first(**arguments):
        with tileway.use_route(first):
            return checkpointed(sample.function)(**arguments)

    with tileway.use_route(second):
        sample.wrapped(lambda _: forward_on_first).assert_accurate()


@differentiable_but_the_branch
@pairs_of_routes
def test_an_override_changed_before_the_backward(draw, first, second, monkeypatch):
    sample = draw(batch=1, heads=1)

    def forward_on_first(**arguments):
        monkeypatch.setenv("TILEWAY_ROUTE", first)
        returned = sample.function(**arguments)
        monkeypatch.setenv("TILEWAY_ROUTE", second)
        return returned

    sample.wrapped(lambda _: forward_on_first).assert_accurate()


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=["no_grad", "inference_mode"])
@in_every_form
def test_modes_without_grad_give_the_same_bits(sample, mode):
    expected = sample.results()["out"]
    with mode():
        out = first_output(sample.mapped(torch.clone)())
    assert not out.requires_grad
    assert_same(out, expected)


def test_grad_enabled_inside_inference_mode_records_nothing():
    x = torch.randn(1, 128, 1, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    expected = tileway.vsa(x, x, x, grid=(8, 4, 4), topk=1)
    with torch.inference_mode(), torch.enable_grad():
        out = tileway.vsa(x, x, x, grid=(8, 4, 4), topk=1)
    assert not out.requires_grad
    assert_same(out, expected.detach())


@only("reference")
@pytest.mark.usefixtures("route")
@inference_only
def test_an_inference_only_operation_refuses_to_drop_a_gradient(sample):
    expected = sample()  # a call that was prepared without grad must not let the next ones through
    for name, x in sample.tensors.items():
        if x.is_floating_point():
            tracked = sample.given(**{name: x.detach().requires_grad_()})
            with torch.no_grad():
                assert_same(tracked(), expected)
            with pytest.raises(RuntimeError, match="grad"):
                tracked()


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
@attentions_in_each_precision
@pytest.mark.parametrize("came_as", [torch.float32, torch.float16], ids=str)
def test_autocast_casts_the_inputs_and_changes_nothing_else(sample, came_as):
    other = sample.mapped(lambda x: x.to(came_as))
    expected = other.mapped(torch.Tensor.bfloat16).results()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = other.results()
    assert_same(results, {name: x.to(came_as) if name.startswith("d") else x for name, x in expected.items()})


@only("reference")
@pytest.mark.usefixtures("route")
@attentions
def test_autocast_leaves_float64(sample):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert first_output(sample.mapped(torch.Tensor.double)()).dtype == torch.float64


@pytest.mark.usefixtures("route")
@differentiable
def test_a_backward_can_be_run_twice(sample):
    tracked = sample.tracked()
    loss, leaves = first_output(tracked()).sin().sum(), list(tracked.inputs.values())
    assert_same(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves))


@only("reference")
@pytest.mark.usefixtures("route")
@trained_attentions
def test_a_second_derivative_is_an_error_and_not_a_wrong_number(sample):
    tracked = sample.tracked()
    (dq,) = torch.autograd.grad(first_output(tracked()).sum(), tracked.inputs["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dq.sum().backward()


@only("reference")
@pytest.mark.usefixtures("route")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # forward_ad's own use of it
def test_a_forward_mode_derivative_is_an_error_and_not_zero(sample):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward"):
        sample.mapped(lambda x: forward_ad.make_dual(x, x.clone()))()


@only("reference")
@pytest.mark.usefixtures("route")
@trained_attentions
def test_an_input_written_before_the_backward_is_noticed(sample):
    tracked = sample.tracked()
    out = first_output(tracked())
    sample.inputs["k"].neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.usefixtures("route")
@differentiable_but_the_branch
def test_at_most_one_tensor_of_the_outputs_size_is_saved_beside_the_inputs(sample):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()), lambda _: None):
        out = first_output(sample.tracked()())
    inputs = {x.untyped_storage().data_ptr() for x in sample.tensors.values()}
    sizes = sorted({each.data_ptr(): each.nbytes() for each in saved if each.data_ptr() not in inputs}.values())
    assert max(sizes, default=0) <= out.nbytes
    assert sum(sizes[:-1]) <= out.nbytes / 4  # lse and one row for each tile
