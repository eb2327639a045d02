"""Attention stays accurate where the softmax is nearly one-hot."""

import pytest

from support.operations import exact_attentions


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
@exact_attentions
@pytest.mark.parametrize("times", [1, 8, 32])
def test_large_queries_and_keys(sample, times):
    sample.given(**{name: times * sample.inputs[name] for name in "qk"}).assert_accurate()
