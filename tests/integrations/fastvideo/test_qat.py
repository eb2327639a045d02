import math
import warnings
from functools import partial

import pytest
import torch

import tileway
from support.routes import only
from support.tensors import assert_same, noise
from tileway.integrations.fastvideo.kernel.triton_kernels import attn_qat_train as entry
from tileway.integrations.fastvideo.kernel.triton_kernels import fused_attention
from tileway.integrations.fastvideo.qat import options
from tileway.integrations.fastvideo.qat.options import Flags
from tileway.measure.accuracy import against_plain, against_truth, assert_accurate
from tileway.measure.families.qat.oracle import nvfp4_fake_quantize as fq
from tileway.measure.families.qat.smoke import LIMITS
from tileway.ops.qat import switches

TRAINING = Flags(True, False, True, True, False, True, True, False, False, False)
SCALE = 128**-0.5
general_routes = only("triton", "reference")


def leaves(queries=40, keys=70, batch=1):
    return [noise(batch, 1, length, 128).requires_grad_() for length in (queries, keys, keys)]


def with_gradients(out, qkv):
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out, *torch.autograd.grad(out, qkv, upstream)], upstream


def scaled_fq(x, axes):
    peak = x.float().abs().amax(axes, keepdim=True).clamp(min=1e-8)
    gain = (6 * 448 / peak.double()).float()
    return fq(x.float() * gain) / gain


def by_slabs(x, rounding):
    return torch.cat([rounding(slab) for slab in x.split(32, 2)], 2)


def truth(qkv, d_out, causal, flags, kv_tile=32, dv="normalized"):
    """The flags' meaning in float64, tile by tile."""
    q, k, v = (x.detach() for x in qkv)
    raw = rounded = q, k - k.mean((0, 1, 2)) if flags.smooth_k else k, v
    round_p = round_p_for_dv = torch.clone
    if flags.IS_QAT:
        round_slab = partial(scaled_fq, axes=(2, 3)) if flags.use_global_sf_QKV else fq
        rounded = [by_slabs(x, round_slab).to(x.dtype) for x in raw]
        axes = 3 if flags.two_level_quant_P else (2, 3) if flags.use_global_sf_P else None
        round_p = partial(by_slabs, rounding=partial(scaled_fq, axes=axes)) if axes else fq
        round_p_for_dv = round_p if flags.fake_quant_P else torch.clone

    def scored(q, k, v):
        scores = q.double() @ k.double().mT * SCALE
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1) & causal
        return q.double(), k.double(), v.double(), scores.masked_fill(hidden, -math.inf)

    _, _, v, scores = scored(*rounded)
    lse, out = scores.logsumexp(3, keepdim=True), 0
    for start in range(0, v.shape[2], kv_tile):
        keys = slice(start, start + kv_tile)
        top = scores[..., : keys.stop].amax(3, keepdim=True)
        out = out + round_p((scores[..., keys] - top).exp()) * (top - lse).exp() @ v[:, :, keys]
    delta = (d_out * (scores.softmax(3) @ v if flags.use_high_prec_o else out)).sum(3, keepdim=True)
    q, k, v, scores = scored(*(rounded if flags.use_qat_qkv_backward else raw))
    unit, d_out = top if dv == "row_max" else lse, d_out.double()
    d_scores = SCALE * (scores - lse).exp() * (d_out @ v.mT - delta)
    weights = torch.cat([round_p_for_dv(tile) for tile in (scores - unit).exp().split(32, 3)], 3) * (unit - lse).exp()
    return out, d_scores @ k, d_scores.mT @ q, weights.mT @ d_out


def assert_right(qkv, causal, flags, given=None, **settings):
    results, d_out = with_gradients(entry.attention(*qkv, causal, SCALE, *(flags if given is None else given)), qkv)
    named = zip(("out", "dq", "dk", "dv"), results, truth(qkv, d_out, causal, flags, **settings), strict=True)
    assert_accurate(against_truth(name, result, expected, LIMITS[name]) for name, result, expected in named)


@general_routes
@pytest.mark.parametrize("name", [name for name in Flags._fields if name != "smooth_q"])
def test_each_flag_that_leaves_training(route, name):
    q, k, v = leaves(batch=1 + (name == "smooth_k"))
    assert_right((q, k + 1, v), False, TRAINING._replace(**{name: not getattr(TRAINING, name)}))


@general_routes
@pytest.mark.parametrize("dv", ["normalized", "row_max"])
def test_causal_calls_with_the_defaults_and_with_scaled_tiles(route, monkeypatch, dv):
    monkeypatch.setenv("TILEWAY_QAT_DV", dv)
    assert_right(leaves(70), True, Flags(), given=(), dv=dv)
    assert_right(leaves(70), True, Flags(two_level_quant_P=False), dv=dv)


@general_routes
def test_the_general_steps_follow_the_mode(route, monkeypatch):
    monkeypatch.setattr(options, "SHORT", 64)
    monkeypatch.setenv("FASTVIDEO_ATTN_QAT_FWD_MODE", "fast")
    assert_right(leaves(20, 150), False, TRAINING._replace(use_global_sf_QKV=True), kv_tile=128)


def test_fused_attention_is_plain_attention():
    def plain(q, k, v):
        return (q @ k.mT * SCALE).softmax(-1) @ v

    ours = partial(fused_attention.attention, causal=False, sm_scale=SCALE)
    assert_accurate(against_plain(ours, plain, dict(zip("qkv", leaves(), strict=True))))


@pytest.mark.parametrize(
    ("variables", "keys", "kv_tile"),
    [
        ({"FWD_MODE": "fast"}, 2049, 128),
        ({"FWD_MODE": "fast"}, 2048, 32),
        ({"FWD_MODE": "Balanced"}, 2049, 32),
        ({"FWD_MODE": "fast", "SM100_OPTIMIZED": "0"}, 2049, 32),
        ({}, 2049, 128 if entry.is_sm100() else 32),
    ],
)
def test_training_is_qat_attention_bit_for_bit(monkeypatch, deterministic, variables, keys, kv_tile):
    for name, value in variables.items():
        monkeypatch.setenv(f"FASTVIDEO_ATTN_QAT_{name}", value)
    qkv = leaves(8, keys)
    native = tileway.qat_attention(*(x.transpose(1, 2) for x in qkv), kv_tile=kv_tile, dv="normalized")
    out = entry.attention(*qkv, False, SCALE, *TRAINING)
    assert_same(with_gradients(out, qkv), with_gradients(native.transpose(1, 2), qkv))


def test_exact_statistics_are_those_of_32_keys(monkeypatch):
    monkeypatch.setenv("FASTVIDEO_ATTN_QAT_FWD_EXACT_M", "1")
    qkv, outs = leaves(8, 2049), []
    for mode in ("fast", "reference"):
        monkeypatch.setenv("FASTVIDEO_ATTN_QAT_FWD_MODE", mode)
        outs.append(entry.attention(*qkv, False, SCALE, *TRAINING))
    assert not torch.equal(*outs)
    assert_same(*(out.grad_fn.saved_tensors[-1] for out in outs))
    assert [x.shape for x in outs[0].grad_fn.saved_tensors[-2:]] == [(1, 1, 8, 128), (1, 1, 8)]
    x = torch.empty(1, 31200, 1, 128, dtype=torch.bfloat16, device="meta")
    assert tileway.explain(tileway.qat_attention, x, x, x, arch="sm100").route == "triton"
    assert not entry._sm100_long_sequence_route(31200, 31200, torch.bfloat16, True, "fast")


def test_the_rules_that_its_tests_read(monkeypatch):
    assert entry._sm100_long_sequence_route(16384, 16384, torch.bfloat16, True, "fast")
    assert not entry._sm100_long_sequence_route(16384, 16400, torch.bfloat16, True, "fast")
    assert [entry._select_sm100_backward_blocks(n, n) for n in (16383, 16384)] == [(64, 64), (64, 128)]
    configs = [entry._sm100_backward_launch_config(keys, torch.bfloat16) for keys in (128, 64)]
    assert configs == [((4, 2), (8, 3)), ((8, 2), (8, 3))]
    monkeypatch.setenv("FASTVIDEO_ATTN_QAT_SM100_WIDE_BWD", "0")
    assert entry._select_sm100_backward_blocks(16384, 16384) == (64, 64)


@only("triton")
def test_a_patched_rule_reaches_the_launch(route, monkeypatch):
    from tileway.ops.qat import triton

    keys, qkv = [], leaves(20, 20)
    monkeypatch.setattr(switches, "LONG", 16)
    monkeypatch.setattr(triton, "attend_backward", lambda _, qkv, *rest: keys.append(rest[-1][1].keys) or qkv)
    out = entry.attention(*qkv, False, SCALE, *TRAINING).sum()
    out.backward(retain_graph=True)
    monkeypatch.setattr(entry, "_select_sm100_backward_blocks", lambda *_: (64, 64))
    out.backward()
    assert keys == [128, 64]


def test_it_warns_once_before_it_loses_dv(monkeypatch):
    options._warn_once.cache_clear()
    qkv = leaves(1, 4096)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        entry.attention(*(x.detach() for x in qkv), False, SCALE, *TRAINING)
        entry.attention(*qkv, False, SCALE)
        for dv, count in (("row_max", 0), ("normalized", 1), ("", 1)):
            monkeypatch.setenv("TILEWAY_QAT_DV", dv)
            entry.attention(*qkv, False, SCALE, *TRAINING)
            assert sum("TILEWAY_QAT_DV=row_max" in str(each.message) for each in caught) == count


@pytest.mark.parametrize("name", ["TILEWAY_QAT_DV", "FASTVIDEO_ATTN_QAT_FWD_MODE", "smooth_q"])
def test_a_bad_choice_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "quick")
    with pytest.raises(ValueError, match=name):
        entry.attention(*leaves(), False, SCALE, *TRAINING._replace(smooth_q=name == "smooth_q"))


@pytest.mark.parametrize("flags", [TRAINING, Flags()])
def test_an_empty_batch(flags):
    qkv = leaves(batch=0)
    results, _ = with_gradients(entry.attention(*qkv, False, SCALE, *flags), qkv)
    assert [x.shape for x in results] == [x.shape for x in (qkv[0], *qkv)]


def test_the_caller_may_write_to_the_output():
    qkv = leaves()
    once, twice = (with_gradients(entry.attention(*qkv, False, SCALE, *TRAINING).mul_(n), qkv)[0] for n in (1, 2))
    torch.testing.assert_close([2 * x for x in once], twice)
