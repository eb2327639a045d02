"""New shapes work in any mode, and large ones are right and take no more memory than they must."""

import pytest
import torch

import tileway
from support.memory import peak_bytes
from support.routes import add_in_one_order, fast_routes, only
from support.tensors import LAYOUTS, assert_same
from support.vsa import large, layer
from tileway.measure.accuracy import relative_error
from tileway.ops.block_sparse import reference

pytestmark = pytest.mark.usefixtures("route")


@pytest.mark.heavy
def test_a_shape_first_seen_in_inference_mode_can_be_trained():
    sample = layer((3, 2, 13), prefix=11)
    with torch.inference_mode():
        sample()
    sample.assert_accurate()


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
@fast_routes
def test_a_shape_first_seen_during_a_graph_capture(route):
    layer(prefix=5).results()  # Triton cannot load a kernel during a capture
    prefix = {"cubin": 21, "triton": 23, "cubin_portable": 25}[route]
    sample, graph = layer((3, 4, 9), prefix=prefix), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = sample.results()
    graph.replay()
    assert_same(results, sample.results())


@only("reference")
def test_the_reference_gives_the_same_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 1)
    layer((1, 3, 280), batch=1, dtype=torch.float32, dim=8, prefix=3, topk=9).assert_accurate()


@pytest.mark.gpu
@fast_routes
def test_a_forward_on_strided_inputs_holds_little_more_than_its_output():
    wan = layer((21, 30, 52), batch=1, heads=1, dim=128, sparsity=0.8)
    wan = wan.mapped(lambda x: LAYOUTS["fused"](x.expand(-1, -1, 12, -1)))
    assert peak_bytes(wan) <= 1.6 * wan.inputs["q"].nbytes


@pytest.mark.gpu
@fast_routes
def test_a_clip_agrees_with_the_reference_in_fp32():
    clip = large()
    results, (_, mask) = clip.results(torch.ones_like), clip(return_mask=True)
    with tileway.use_route("reference"):
        truths = clip.given(sparsity=None, mask=mask).mapped(torch.Tensor.float).results(torch.ones_like)
    errors = {name: relative_error(results[name], truth) for name, truth in truths.items()}
    assert max(errors.values()) < torch.finfo(torch.bfloat16).eps, errors


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic", "much_memory")
@fast_routes
def test_results_of_more_than_2_31_elements_are_right_at_the_far_end(monkeypatch):
    add_in_one_order(monkeypatch)
    one = layer((4, 8, 8), batch=1, heads=2, dim=128, gate=0)
    batch = 2**31 // one.inputs["q"].numel() + 2

    def upstream(out):
        return one.inputs["v"].expand_as(out)

    results = one.mapped(lambda x: x.expand(batch, -1, -1, -1)).results(upstream)
    assert_same({name: x[-1:] for name, x in results.items()}, one.results(upstream))
