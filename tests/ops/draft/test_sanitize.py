"""Small calls that reach every CUDA kernel and its branches, for compute-sanitizer (`make sanitize`)."""

import pytest

from support.draft import assert_follows, attention, markov
from support.routes import only
from support.tensors import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.usefixtures("route"), only("cubin")]


@pytest.mark.parametrize(("tokens", "heads"), [(5, 9), (8, 16)])
def test_attention(tokens, heads):
    sample = attention([-1, 62, 127, 900_000], tokens=tokens, heads=heads, holes=0.2)
    assert_follows(sample(), sample.moved("cpu").truth())  # the sanitizer would check cuBLAS's kernels too


@pytest.mark.parametrize(("batch", "vocabulary"), [(3, 333), (70, 1024)])
def test_markov_logits(batch, vocabulary):
    sample = markov(batch, vocabulary)
    assert_same(sample().cpu(), sample.moved("cpu").truth().float())


def test_indices_out_of_range():
    drafting, logits = attention(), markov(1)
    drafting.options["slots"][0], drafting.options["last"][1], logits.options["prev"][0] = 4, -999, 50
    assert drafting().isnan().all()
    assert logits().isnan().all()
