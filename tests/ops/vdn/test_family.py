"""What holds for all three parts of the family."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from support.vdn_branch import branch, prompt
from support.vdn_stages import gather
from support.vdn_window import window
from tileway import ops, vdn


def test_the_public_module_names_the_familys_functions_and_nothing_else():
    assert vdn.__all__ == ops.vdn.__all__ == [name for name in dir(vdn) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("make", "names", "axis", "message"),
    [
        (gather, ("prefix", "suffix", "alpha"), 0, "prefix must have shape .*a frame for each bound"),
        (gather, ("alpha",), 1, "alpha must have shape"),
        (window, ("q", "k", "v"), 1, "q must have shape .*the prefix and the grid"),
        (window, ("k", "v"), 1, "k must have shape"),
        (branch, ("q", "k", "v", "beta", "gate"), 1, "q must hold 75 tokens"),
        (branch, ("alpha",), 1, "alpha must have shape"),
        (prompt, ("v",), 1, "v must have shape"),
    ],
)
def test_a_traced_graph_refuses_shapes_that_its_kernels_would_trust(make, names, axis, message):
    sample = make().moved("cpu")
    graph = make_fx(lambda inputs: sample(**inputs))(sample.inputs)
    longer = {name: torch.cat([x, x], axis) if name in names else x for name, x in sample.inputs.items()}
    with pytest.raises(ValueError, match=message):
        graph(longer)
