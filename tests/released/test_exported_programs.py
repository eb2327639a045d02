"""Programs that release 0.1.0 saved with `torch.export` still load, and compute what the eager calls do.

Beside an operator's schema, a saved program fixes the meaning of its arguments and results, such as the string that
holds the forced routes. The files are never saved again. They hold no example inputs and no stack traces.
"""

from pathlib import Path

import pytest
import torch

import tileway
from tileway import vdn

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved the programs")


def gated_vsa(q, k, v, gate):
    return (tileway.vsa(q, k, v, grid=(3, 5, 6), sparsity=0.5, gate=gate, prefix=6),)


def other_attentions(q, k, v, gate):
    """This one was saved inside `use_route("reference")` and, within that, `use_route(qat_attention="reference")`."""
    return (
        tileway.qat_attention(q, k, v, causal=True),
        vdn.window_attention(q, k, v, grid=(6, 3, 5), prefix=6, chunk=1, radius=1),
        tileway.decode_attention(gate[:, :1], k, v, window=40),
    )


def inputs():
    return torch.randn(4, 1, 96, 2, 64, generator=torch.Generator().manual_seed(0)).unbind()


def load(function):
    return torch.export.load(HERE / f"{function.__name__}.pt2")


@pytest.mark.parametrize(
    ("function", "operators"),
    [(gated_vsa, {"vsa"}), (other_attentions, {"qat_attention", "window_attention", "decode_attention"})],
)
def test_a_saved_program_computes_what_the_eager_call_does(function, operators):
    expected, program = function(*inputs()), load(function)
    assert {f"tileway.{name}.default" for name in operators} <= {str(node.target) for node in program.graph.nodes}
    assert all(out.any() for out in expected)
    torch.testing.assert_close(program.module()(*inputs()), expected)


def test_a_saved_program_has_the_gradients_of_the_eager_call():
    tensors = [x.clone().requires_grad_() for x in inputs()]
    expected = torch.autograd.grad(gated_vsa(*tensors)[0].square().sum(), tensors)
    found = torch.autograd.grad(load(gated_vsa).module()(*tensors)[0].square().sum(), tensors)
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(found, expected)


def test_a_saved_program_keeps_the_routes_that_were_forced(monkeypatch):
    """The variable's route refuses CPU tensors, so a program runs only if its own routes are stronger."""
    expected = other_attentions(*inputs())
    monkeypatch.setenv("TILEWAY_ROUTE", "cubin")
    torch.testing.assert_close(load(other_attentions).module()(*inputs()), expected)
    with pytest.raises(tileway.RouteError):
        load(gated_vsa).module()(*inputs())
