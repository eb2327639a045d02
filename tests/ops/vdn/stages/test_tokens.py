"""The four stages that work on tokens."""

import math

import pytest
import torch

from support.launches import launches
from support.routes import DEVICE, fast_routes, only, uncompiled_routes
from support.tensors import assert_same, far_apart, laid_out, noise, spaced
from support.vdn_stages import ON_TOKENS, assert_rounded_once, conv, epilogue, prep, silu
from tileway import vdn
from tileway.ops.vdn.stages.cubin import RUN

pytestmark = pytest.mark.usefixtures("route", "deterministic")

every_stage = pytest.mark.parametrize("make", ON_TOKENS.values(), ids=ON_TOKENS)
activations = pytest.mark.parametrize("make", [conv, silu])
with_and_without_l2norm = pytest.mark.parametrize("l2norm", [True, False])


@every_stage
@pytest.mark.parametrize("times", [1, 32])
@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (32, torch.float16)], ids=str)
def test_results_are_rounded_once(make, dim, dtype, times):
    sample = make(3, 37, dim=dim, dtype=dtype, times=times)
    assert_rounded_once(sample)
    sample.assert_accurate()


@every_stage
@uncompiled_routes
@pytest.mark.parametrize("dim", [16, 64, 256])
def test_other_head_sizes(make, dim):
    assert_rounded_once(make(2, 4096 // dim + 3, 3, dim))


@every_stage
def test_one_token_of_one_head(make):
    assert_rounded_once(make(1, 1, 1))


@every_stage
@only("reference")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_reference_takes_wide_types_and_any_head_size(make, dtype):
    sample = make(dim=7, dtype=dtype)
    sample.assert_accurate()
    assert {x.dtype for x in sample.results().values()} == {dtype}


@pytest.mark.parametrize("frames", [1, 2, 4, 5, RUN, RUN + 1, 2 * RUN + 5])
def test_the_taps_reach_two_frames_each_way(frames):
    assert_rounded_once(conv(frames, 3, 1).given(l2norm=False))


@with_and_without_l2norm
@pytest.mark.parametrize(
    ("make", "by_token", "by_frame"),
    [(conv, {}, {"frame_major": True}), (silu, {"per_frame": None}, {})],
    ids=["conv", "silu"],
)
def test_frame_major_results_have_the_same_bits(make, by_token, by_frame, l2norm):
    sample = make(3, 13, 3).given(l2norm=l2norm)
    assert_rounded_once(sample.given(**by_frame))
    assert_same(sample(**by_frame), sample(**by_token).view(3, 13, 3, 128).transpose(1, 2))


@activations
@pytest.mark.parametrize("times", [0, 1e-9, 1e4])
def test_a_head_of_zeros_or_of_extreme_values(make, times):
    assert_rounded_once(make(3, 5, times=times))


def test_eps_counts_beside_a_small_readout():
    assert_rounded_once(epilogue(times=1e-3))
    assert_rounded_once(epilogue(times=1e-3).given(eps=0))


@pytest.mark.parametrize("beta_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_statistics_operands_are_exact(beta_dtype):
    sample = prep(3, 19)
    key, value, _ = sample.inputs.values()
    beta = noise(57, 2, dtype=beta_dtype)
    beta[0], beta[1], key[2], value[2] = 0, 1, 1e-39, 1e-39  # The last two are subnormal.
    scale = beta[..., None].float()
    expected = key, key.float(), key.float() * scale, (value.float() * scale).bfloat16()
    assert_same(sample(beta=beta), [x.view(3, 19, 2, 128).transpose(1, 2) for x in expected])


@pytest.mark.parametrize("make", [conv, epilogue])
def test_a_weight_has_a_dtype_and_strides_of_its_own(make):
    sample = make(3, 5)
    assert_rounded_once(sample.given(weight=spaced(noise(*sample.options["weight"].shape, dtype=torch.float32))))


@every_stage
def test_a_nan_stays_in_its_token_and_head(make):
    sample = make(7, 3).given(**{conv: {"frame_major": True}}.get(make, {}))
    next(iter(sample.inputs.values())).view(7, -1)[3, 0] = math.nan
    out = sample.results()["out"].view(7, -1)
    spoiled = torch.zeros_like(out, dtype=torch.bool)
    spoiled[slice(1, 6) if make is conv else 3, : 1 if make is prep else 128] = True
    assert_same(out.isnan(), spoiled)


@pytest.mark.gpu
@every_stage
@fast_routes
def test_a_fused_view_is_read_in_place(make):
    torch.use_deterministic_algorithms(False)  # which would fill each result with NaN first
    assert len(launches(make().mapped(lambda x: laid_out(x, "fused")))) == 1


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@every_stage
@fast_routes
@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_2_31_elements(make, axis):
    sample = make(3, 11, 3)
    expected = sample()
    for name, x in sample.inputs.items():
        assert_same(sample(**{name: far_apart(x, axis)}), expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
def test_the_last_frame_of_a_fused_tensor_of_56_heads():
    per_frame, heads = 24 * 42, 56
    qkv, weight = (
        torch.randn(102 * per_frame, 3, heads, 128, dtype=torch.bfloat16, device=DEVICE),
        noise(heads * 128, 5),
    )
    assert qkv.numel() > 2**31

    def last_frames(qkv):
        (q, k, v), frames = qkv.unbind(1), len(qkv) // per_frame
        yield vdn.silu_l2norm(q, True, per_frame)[-1].clone()
        yield vdn.temporal_conv_act(k.view(frames, per_frame, -1), weight, heads, 128, True)[-per_frame:].clone()
        yield [x[-1].clone() for x in vdn.frame_stats_prep(k, v, q[..., 0], frames, per_frame)]

    assert_same(list(last_frames(qkv)), list(last_frames(qkv[-3 * per_frame :].clone())))
