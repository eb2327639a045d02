"""`merge_attention`."""

import math

import pytest
import torch

import tileway
from support.decode import assert_near, assert_right, attention, logits, merging
from support.routes import fast_routes, heavy, only, uncompiled_routes
from support.tensors import assert_same, far_apart

pytestmark = pytest.mark.usefixtures("route")


@uncompiled_routes
@pytest.mark.parametrize("parts", [1, 2, heavy(9), 33, heavy(130)])
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(64, torch.float16), heavy(128, torch.bfloat16), heavy(256, torch.float16), (512, torch.bfloat16)],
    ids=str,
)
def test_any_number_of_parts(parts, dim, dtype):
    assert_right(merging(parts, heads=5, dim=dim, dtype=dtype, sinks=logits(5, dtype) if parts % 2 else None))


@uncompiled_routes
def test_a_head_size_that_is_no_power_of_two():
    assert_right(merging(dim=24))


@only("triton", "reference")
def test_fp32_parts_of_any_head_size():
    merging(dim=20, dtype=torch.float32).assert_accurate()


def test_the_parts_of_a_cache_merge_into_the_whole():
    sample, sinks = attention(200, [200, 90, 0]), logits(4)
    lengths = sample.options["lengths"]
    cuts = ((0, 50), (50, 51), (51, 120), (120, 200))
    parts = [sample(starts=torch.full_like(lengths, start), lengths=lengths.clamp(max=end)) for start, end in cuts]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    out, lse = tileway.merge_attention(outs, lses, sinks=sinks)
    true_out, true_lse = sample.given(sinks=sinks).truth()
    torch.testing.assert_close(lse, true_lse.float())
    assert (out - true_out).norm() <= torch.finfo(out.dtype).eps / 2 * true_out.norm()  # two roundings


@pytest.mark.parametrize("has_sinks", [False, True])
def test_an_empty_part_drops_out_whatever_it_holds(has_sinks):
    sample = merging(3, sinks=logits(2) if has_sinks else None)
    outs, lses = sample.inputs["outs"], sample.options["lses"]
    outs[0], lses[0] = math.nan, -math.inf
    outs[:, 1, 2], lses[:, 1, 2] = math.nan, -math.inf
    out, lse = sample()
    assert_near((out, lse), sample.given(outs=outs[1:].nan_to_num(), lses=lses[1:]).truth())
    assert (out[1, 2] == 0).all()
    assert (lse[1, 2] == -math.inf).all()


@pytest.mark.parametrize("shift", [-3000, 3000])
def test_lses_far_from_zero(shift):
    sample = merging()
    sample.options["lses"] += shift
    assert_right(sample)


def test_a_nan_part_spoils_its_own_row_alone():
    sample = merging()
    out, lse = sample()
    sample.inputs["outs"][1, 0, 2, 1] = sample.options["lses"][1, 0, 2, 1] = out[0, 2, 1] = lse[0, 2, 1] = math.nan
    assert_same(sample(), (out, lse))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
def test_offsets_beyond_2_31():
    sample = merging(batch=3, heads=3)
    for axis in range(4):
        assert_near(sample(outs=far_apart(sample.inputs["outs"], axis)), sample.truth())
