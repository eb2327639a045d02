"""`qat_attention` against its recurrence in float64."""

import math

import pytest
import torch

import tileway
from support.qat import assert_within_limits, attention
from support.routes import heavy, only
from support.tensors import assert_same
from tileway.measure.accuracy import relative_error
from tileway.measure.families.qat import oracle
from tileway.ops.qat import reference

pytestmark = pytest.mark.usefixtures("route")

HALF = torch.float16
dv_modes = pytest.mark.parametrize("dv", ["row_max", "normalized"])
all_routes = only("cubin", "triton_long", "triton", "reference")
general_routes = only("triton", "reference")


@all_routes
@pytest.mark.parametrize("tokens", [1, 15, 17, 63, 65, 127, 128, 129, 200, heavy(256), heavy(1000)])
def test_ragged_lengths(tokens):
    assert_within_limits(attention(tokens))


@all_routes
@dv_modes
@pytest.mark.parametrize("lengths", [(1, 200), (200, 1), (65, 17), (17, 300), heavy((700, 385))], ids=str)
def test_lengths_that_differ(lengths, dv):
    assert_within_limits(attention(*lengths, dv=dv))


@all_routes
def test_several_samples_and_heads_without_grad():
    assert_within_limits(attention(70, 150, batch=2, heads=3), backward=False)


@general_routes
@pytest.mark.parametrize(("tokens", "dv"), [(1, "row_max"), (17, "normalized"), (129, "row_max"), (200, "normalized")])
def test_causal(tokens, dv):
    assert_within_limits(attention(tokens, causal=True, dv=dv))


@general_routes
@pytest.mark.parametrize(("kv_tile", "dim", "dtype"), [(32, 64, HALF), (64, 32, torch.bfloat16)], ids=str)
def test_each_kv_tile(kv_tile, dim, dtype):
    assert_within_limits(attention(200, kv_tile=kv_tile, dim=dim, dtype=dtype, causal=True))
    assert_within_limits(attention(65, 200, kv_tile=kv_tile, dim=dim, dtype=dtype, dv="normalized"))


@general_routes
@pytest.mark.parametrize("dim", [16, 256])
def test_the_least_and_the_greatest_head_size(dim):
    assert_within_limits(attention(70, 150, dim=dim))


@only("reference")
def test_the_limits_tell_the_kv_tiles_apart():
    sample = attention(200)
    for kv_tile in (32, 64):
        with pytest.raises(AssertionError, match="out errs"):
            assert_within_limits(sample.wrapped(lambda f, n=kv_tile: lambda **given: f(**given, kv_tile=n)))


@dv_modes
@pytest.mark.parametrize("scale", [-0.1, 0.0, 0.3])
def test_any_scale(scale, dv):
    assert_within_limits(attention(65, 150, scale=scale, dv=dv))


@pytest.mark.parametrize(("times", "scale"), [(8, None), (32, None), (32, -0.1)])
def test_large_inputs(times, scale):
    sample = attention(200, times=times, scale=scale)
    assert_within_limits(sample, backward=False)
    sample.assert_accurate()  # Few rows have a gradient here, and the rounding of O' weighs on those.


@all_routes
@pytest.mark.parametrize("keys", [65, 129])
def test_keys_that_are_not_there_get_no_weight(keys):
    sample = attention(40, keys)
    q, k, _ = sample.inputs.values()
    q[..., 0], k[..., 0] = 48, -48  # every score is near -200
    q[..., 1:16], k[..., 1:16] = 0, 0
    assert_within_limits(sample, backward=False)
    sample.assert_accurate()


@all_routes
@pytest.mark.heavy
def test_at_video_length_only_row_max_keeps_dv():
    sample = attention(64, 31_200, heads=1)
    assert_within_limits(sample)
    kept, lost = (sample.given(dv=dv).results()["dv"] for dv in ("row_max", "normalized"))
    assert kept.any(-1).all()
    assert lost.any(-1).float().mean() < 0.01


@only("reference")
def test_row_max_stays_near_the_unrounded_gradient():
    sample = attention(64, 8192, heads=1, dtype=torch.float32)
    q, k = (oracle.nvfp4_fake_quantize(sample.inputs[name])[0, :, 0] for name in "qk")
    results = sample.results()
    unrounded = (q @ k.T * 128**-0.5).softmax(-1).T @ results["out"].cos()[0, :, 0]
    assert relative_error(results["dv"][0, :, 0], unrounded) < 0.15


@pytest.mark.usefixtures("deterministic")
def test_dv_changes_nothing_else():
    sample = attention(20, 150, heads=1)
    first, second = (sample.given(dv=dv).results() for dv in ("row_max", "normalized"))
    assert not torch.equal(first.pop("dv"), second.pop("dv"))
    assert_same(first, second)


def test_lse_is_optional_and_has_no_gradient():
    sample = attention(20, heads=1).tracked()
    out, lse = sample()
    assert (lse.dtype, lse.shape, lse.requires_grad) == (torch.float32, (1, 20, 1), False)
    assert_same(sample(return_lse=False), out)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_input_alone_needs_a_gradient(name, deterministic):
    sample = attention(20, heads=1)
    x = sample.inputs[name].clone().requires_grad_()
    out, _ = sample(**{name: x})
    out.mul_(1).backward(out.detach().cos())  # nothing saved is the output, so it may be written to
    assert_same(x.grad, sample.results()[f"d{name}"])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_that_the_forward_could_not_foresee(deterministic):
    """Under vmap no input seems to require grad, so the forward makes no O'."""

    def batched(function):
        def call(q, k, v, **options):
            return tuple(x[0] for x in torch.vmap(function)(q[None], k[None], v[None], **options))

        return call

    sample = attention(20, heads=1)
    results, expected = (each.results(torch.ones_like) for each in (sample.wrapped(batched), sample))
    for name in ("dq", "dk", "dv"):
        assert_same(results[name], expected[name])


@pytest.mark.parametrize("lengths", [(5, 0), (0, 5)], ids=str)
def test_no_keys_or_no_queries(lengths):
    results = attention(*lengths).results()
    assert (results.pop("out1") == -math.inf).all()
    assert [name for name, x in results.items() if x.any()] == []
    assert (results["dq"].shape[1], results["dk"].shape[1]) == lengths


@only("reference")
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_in_float64_at_any_head_size_and_in_chunks(causal, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 1)
    attention(150, dim=24, dtype=torch.float64, causal=causal, kv_tile=32).assert_accurate()


@only("reference")
def test_one_key_gives_its_value_times_the_rounded_one():
    q, k, v = attention(3, 1, dtype=torch.float32).inputs.values()
    one = 6 * 0.171875  # 1/6 in E4M3
    assert_same(tileway.qat_attention(q, k, v), (one * oracle.nvfp4_fake_quantize(v)).expand_as(q))
