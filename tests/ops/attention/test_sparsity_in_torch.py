"""A call that returns `Blocks` compiles, exports, replays and never syncs. `tests/ops/test_*.py` hold the plain one."""

import pytest
import torch

import tileway
from support.attention import behind, masked, sparse, sparse_with_everything
from support.routes import only
from support.sparsity import fast_in_both_precisions
from support.tensors import LAYOUTS, assert_same, coins

pytestmark = pytest.mark.usefixtures("route")


def with_blocks(**changes):
    return sparse_with_everything().given(return_blocks=True, **changes)


@pytest.mark.usefixtures("compiler")
@only("reference")
def test_one_graph_serves_every_length_and_prefix():
    graphs = []
    function = torch.compile(
        tileway.attention, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(0) or graph
    )
    for tokens, prefix in ((200, 7), (333, 70), (515, 129)):
        sample = sparse(tokens, make=masked, prefix=prefix, return_blocks=True)
        returned = sample.wrapped(lambda _: function)()
        assert type(returned[1]) is tileway.Blocks
        assert_same(returned, sample())
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("compiler")
@only("cubin")
def test_inductor_gives_the_same_bits():
    sample = with_blocks()
    function = torch.compile(tileway.attention, fullgraph=True, options={"compile_threads": 1})
    assert_same(sample.wrapped(lambda _: function)(), sample())


@pytest.mark.heavy
def test_opcheck():
    arguments = *with_blocks().tensors.values(), 0.125, "full", 0.7, 40, 30, True, tileway.routing.forced()
    torch.library.opcheck(torch.ops.tileway.attention.default, arguments)


@only("reference")
def test_an_exported_program_takes_another_length():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            out, blocks = tileway.attention(q, k, v, sparsity=0.7, prefix=9, return_blocks=True)
            return out, *blocks

    first, second = (tuple(sparse(tokens).inputs.values()) for tokens in (200, 333))
    program = torch.export.export(Layer(), first, dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}] * 3)
    assert_same(program.module()(*second), Layer()(*second))


@pytest.mark.heavy
def test_autocast_does_not_reach_the_grouping():
    sample = with_blocks()
    expected = sample()
    with torch.autocast(sample.inputs["q"].device.type, torch.bfloat16):
        assert_same(sample(), expected)


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["fused", "heads_first", "expanded_batch", "strided_dim", "misaligned_base"])
def test_any_strides_give_the_same_bits(layout):
    strided = with_blocks().mapped(LAYOUTS[layout])
    assert_same(strided(), strided.mapped(lambda x: x.clone(memory_format=torch.contiguous_format))())


@pytest.mark.gpu
@fast_in_both_precisions
def test_a_graph_replays_on_new_values_and_masks(precision):
    def draw(chance):
        sample = sparse(5000, heads=(2, 1), prefix=70, precision=precision, return_blocks=True)
        return behind(coins(2, 5000, chance=chance), sample)

    sample, graph = draw(0.9), torch.cuda.CUDAGraph()
    sample()  # Triton cannot load a kernel during a capture
    with torch.cuda.graph(graph):
        returned = sample()
    for other in map(draw, (1, 0.05, 0, 0.6)):
        sample.overwrite(other)
        graph.replay()
        assert_same(returned, other())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@fast_in_both_precisions
def test_the_host_never_waits(precision):
    sample = sparse(5000, make=masked, heads=(2, 1), suffix=70, precision=precision, return_blocks=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        returned = sample()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(returned, sample())


@pytest.mark.gpu
@only("triton")
def test_a_new_sparsity_or_length_compiles_no_kernel(monkeypatch):
    from triton import knobs

    sparse(200)()
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for tokens, sparsity, prefix in ((1, 0.5, 0), (64, 0.1, 1), (1024, 0.9, 0), (1100, 0.8, 64), (2048, 0.5, 1024)):
        sparse(tokens, make=masked, sparsity=sparsity, prefix=prefix)()
    assert compiled == []
