"""A size beyond its block raises where a check is free, and elsewhere turns the rows that it feeds into NaN."""

import pytest
import torch

from support.routes import HAS_GPU
from support.tensors import assert_same, indices
from support.vsa import attention, mean

pytestmark = [
    pytest.mark.usefixtures("route", "deterministic"),
    pytest.mark.parametrize(
        ("size", "dtype"),
        [(-1, torch.int32), (65, torch.int32), (2**31 - 1, torch.int32), (2**32 + 5, torch.int64)],
        ids=str,
    ),
]


def test_it_raises_on_the_cpu_or_when_checks_are_on(size, dtype, monkeypatch):
    if HAS_GPU:
        monkeypatch.setenv("TILEWAY_CHECK", "1")
    sizes = indices([64, size, 3], dtype)
    with pytest.raises(ValueError, match=rf"kv_sizes must lie in \[0, 64\], got {size}"):
        attention()(kv_sizes=sizes)
    with pytest.raises(ValueError, match=rf"sizes must lie in \[0, 64\], got {size}"):
        mean()(sizes=sizes)


@pytest.mark.gpu
def test_only_the_queries_that_select_the_block_get_nan(size, dtype):
    mask = indices([[[[1, 1, 0], [1, 0, 1], [0, 0, 1]]]]).bool()
    sample = attention(mask, sizes=[40, 64, 64])
    clean, results = sample.results(), sample.given(kv_sizes=indices([40, 64, size], dtype)).results()
    assert results["out"][:, 64:].isnan().all()
    for name in ("out", "out1", "dq"):
        assert_same(results[name][:, :64], clean[name][:, :64])


@pytest.mark.gpu
@pytest.mark.operation("block_mean")
def test_only_the_mean_of_that_block_is_nan(size, dtype):
    sample = mean([40, 64, 64])
    clean, results = sample.results(), sample.given(sizes=indices([40, 64, size], dtype)).results()
    assert results["out"][:, 2].isnan().all()
    assert_same((results["out"][:, :2], results["dx"][:, :128]), (clean["out"][:, :2], clean["dx"][:, :128]))
