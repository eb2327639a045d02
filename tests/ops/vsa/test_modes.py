"""Ways of running PyTorch that could otherwise go wrong in silence."""

import pytest
import torch

import tileway
from support.routes import DEVICE
from support.tensors import assert_same, noise


def test_a_forward_mode_derivative_is_an_error_and_not_zero():
    x = noise(1, 64, 1, 64)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(tileway.block_mean, (x,), (x,))


@pytest.mark.usefixtures("route")
def test_autocast_to_the_other_16_bit_type_changes_nothing():
    x, coarse = noise(1, 64, 1, 64, dtype=torch.float16), noise(1, 1, 1, 64, dtype=torch.float16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = tileway.block_mean(x), tileway.combine(coarse, x, x)
    assert_same(results, (tileway.block_mean(x), tileway.combine(coarse, x, x)))


@pytest.mark.usefixtures("route")
def test_a_graph_exported_for_inference_can_be_trained():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return tileway.vsa(x, x, x, grid=(2, 4, 8), topk=1, gate=0.5)

    x = noise(1, 64, 1, 64)
    exported = torch.export.export(Layer(), (x,)).module()
    x.requires_grad_()
    assert_same(*(torch.autograd.grad(layer(x).sum(), x) for layer in (exported, Layer())))


def test_combine_reuses_a_view_that_autograd_would_not_write_to():
    coarse, (sparse, _) = noise(1, 1, 1, 64).requires_grad_(), noise(2, 1, 64, 1, 64).unbind()
    out = tileway.combine(coarse, sparse, 1, reuse_sparse=True)
    out.sum().backward()
    assert out.data_ptr() == sparse.data_ptr()
    assert (coarse.grad == 64).all()
