"""Which route takes which call. Planning needs no GPU."""

import pytest
import torch

import tileway
from support.draft import attention, markov
from support.routes import CHIPS, ROUTES
from support.tensors import laid_out

pytestmark = pytest.mark.skipif("triton" not in ROUTES, reason="needs Triton")


@pytest.mark.parametrize("draw", [attention, markov])
def test_every_chip_has_a_cubin_and_wide_types_take_the_reference(draw):
    sample = draw()
    assert {sample.planned(arch).route for arch in CHIPS} == {"cubin"}
    assert sample.planned("cpu").route == sample.mapped(torch.Tensor.float).planned("sm90").route == "reference"


@pytest.mark.parametrize("draw", [attention, markov])
def test_another_width_is_refused_by_the_cubin_with_the_reason(draw):
    decision = draw().mapped(lambda x: x[..., :40]).planned("sm90")
    assert "40" in "".join(decision.refused["cubin"])


@pytest.mark.parametrize(
    ("layout", "is_copied"), [("cropped", False), ("misaligned_base", True), ("strided_dim", True)]
)
@pytest.mark.parametrize("draw", [attention, markov])
def test_the_cubins_name_their_copies(draw, layout, is_copied):
    sample = draw().moved("meta").mapped(lambda x: laid_out(x, layout))
    notes = tileway.explain(sample.function, **sample.inputs, **sample.options, arch="sm90").notes
    assert [note.partition(" is copied")[0] for note in notes] == list(sample.inputs) * is_copied
