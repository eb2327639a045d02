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


def copied(sample):
    return [note.partition(" is copied")[0] for note in sample.planned("sm90").notes]


@pytest.mark.parametrize("name", ["ring", "block"])
@pytest.mark.parametrize(("stride", "is_copied"), [(2**31 - 8, False), (2**31, True)])
def test_vectors_too_far_apart_are_named_as_copies(name, stride, is_copied):
    sample = attention().moved("meta")
    x = sample.inputs[name]
    assert copied(sample.given(**{name: x.new_empty_strided(x.shape, (512, stride, 1))})) == [name] * is_copied


@pytest.mark.parametrize(
    ("draw", "name", "like"), [(attention, "out", "q"), (markov, "out", "base"), (markov, "base", "base")]
)
def test_strided_results_and_logits_are_named_as_copies(draw, name, like):
    sample = draw().moved("meta")
    assert copied(sample.given(**{name: laid_out(sample.tensors[like], "strided_dim")})) == [name]
