"""New lengths cost torch.compile no new graphs, and Triton no new kernels."""

import pytest
import torch

from support.operations import OF_LENGTH, on_their_routes
from support.routes import only
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("route")


@pytest.mark.usefixtures("compiler")
@only("reference")
@pytest.mark.parametrize("of_length", OF_LENGTH.values(), ids=OF_LENGTH)
def test_twenty_lengths_share_a_few_graphs(of_length):
    graphs = []
    function = torch.compile(of_length(2).function, fullgraph=True, backend=lambda graph, _: graphs.append(0) or graph)
    for sample in map(of_length, range(2, 22)):
        assert_same(sample.wrapped(lambda _: function)(), sample())
    assert len(graphs) <= 3


@pytest.mark.gpu
@on_their_routes(OF_LENGTH, lambda route: route.triton)
def test_twenty_lengths_compile_no_triton_kernel_after_the_first(name, monkeypatch):
    from triton import knobs

    OF_LENGTH[name](3).results()
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for n in range(1, 21):
        OF_LENGTH[name](n).results()
    assert compiled == []
