"""New lengths cost torch.compile no new graphs."""

import pytest
import torch

from support import qat, vsa
from support.routes import only
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("route", "compiler")

OF_LENGTH = vsa.OF_LENGTH | qat.OF_LENGTH


@only("reference")
@pytest.mark.parametrize("of_length", OF_LENGTH.values(), ids=OF_LENGTH)
def test_twenty_lengths_share_a_few_graphs(of_length):
    graphs = []
    function = torch.compile(of_length(2).function, fullgraph=True, backend=lambda graph, _: graphs.append(0) or graph)
    for sample in map(of_length, range(2, 22)):
        assert_same(sample.wrapped(lambda _: function)(), sample())
    assert len(graphs) <= 3
