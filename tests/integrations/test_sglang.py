"""SGLang's names for the VDN stages. Fake CUDA tensors show what the predicates do on a machine with no GPU."""

import inspect
from unittest.mock import patch

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tileway
from support.routes import DEVICE, HAS_GPU, only
from support.tensors import assert_same, noise
from tileway import vdn
from tileway.integrations import sglang
from tileway.measure.accuracy import against_truth, assert_accurate

F, S, H = 3, 5, 2
D = 32


def calls(make, dim):
    """For each stage, its predicate's arguments and then its own other ones, under SGLang's keywords."""
    rows = F * S, H, dim
    return {
        "temporal_conv_act": (
            {"x": make(F, S, H * dim), "heads": H, "head_dim": dim},
            {"w": make(H * dim, 5), "l2norm": True, "frame_major": True},
        ),
        "silu_l2norm": ({"tokens": make(*rows)}, {"l2norm": True, "per_frame": S}),
        "frame_stats_prep": (
            {"key": make(*rows), "value": make(*rows)},
            {"beta": make(F * S, H), "num_frames": F, "tokens_per_frame": S},
        ),
        "linear_epilogue": (
            {"readout": make(F, H, S, dim)},
            {"norm_weight": make(dim), "gate": make(*rows), "eps": 1e-6},
        ),
    }


def fakes(device="cuda", dtype=torch.bfloat16):
    mode = FakeTensorMode()

    def make(*shape):
        with mode:
            return torch.empty(shape, dtype=dtype, device=device)

    return make


every_stage = pytest.mark.parametrize("stage", calls(torch.empty, D))


@every_stage
@pytest.mark.parametrize("dim", [16, 128, 256])
def test_a_predicate_holds_for_bf16_on_a_gpu(stage, dim):
    assert getattr(sglang, f"can_use_vdn_{stage}")(**calls(fakes(), dim)[stage][0]) is True


@every_stage
@pytest.mark.parametrize(
    ("options", "dim"),
    [
        ({"device": "cpu"}, D),
        ({"dtype": torch.float16}, D),
        ({"dtype": torch.float32}, D),
        ({}, 48),
        ({}, 8),
        ({}, 512),
    ],
    ids=str,
)
def test_a_function_raises_where_its_predicate_is_false(stage, options, dim):
    judged, others = calls(fakes(**options), dim)[stage]
    assert getattr(sglang, f"can_use_vdn_{stage}")(**judged) is False
    with pytest.raises(ValueError, match=rf"^{next(iter(judged))} .*must be bfloat16 on a CUDA device .* got torch\."):
        getattr(sglang, f"vdn_{stage}")(**judged, **others)


def test_predicates_judge_shapes():
    make = fakes()
    assert not sglang.can_use_vdn_temporal_conv_act(make(F, S, H * D), H + 1, D)
    assert not sglang.can_use_vdn_silu_l2norm(make(F, S, H, D))
    assert not sglang.can_use_vdn_frame_stats_prep(make(S, H, D), make(S, H, 2 * D))
    assert not sglang.can_use_vdn_frame_stats_prep(make(S, H, D), None)
    assert not sglang.can_use_vdn_linear_epilogue(make(S, H, D))


def test_the_gather_takes_square_fp32_states():
    make, holds = fakes(dtype=torch.float32), sglang.can_use_vdn_gather_linear_state
    assert holds(prefix=make(F, H, D, D))
    refused = make(F, H, 48, 48), make(F, H, 2 * D, D), fakes()(F, H, D, D), torch.empty(F, H, D, D)
    assert not any(map(holds, refused))
    assert tileway.integrations.sglang.gather_linear_state is vdn.gather_linear_state


@only("cubin", "reference")
def test_each_function_gives_its_stage_s_bits(route, monkeypatch):
    """As in SGLang, weights may require grad, and `beta` and `gate` may be fp32."""
    if not HAS_GPU:
        monkeypatch.setattr(sglang, "_is_on_gpu", lambda *_: True)
    x, w, key, value = noise(F, S, H * D), noise(H * D, 5), noise(F * S, H, 2 * D)[..., :D], noise(F * S, H, D)
    readout, weight = noise(F, H, S, D), noise(D)
    beta, gate = noise(F * S, H, dtype=torch.float32), noise(F * S, H, D, dtype=torch.float32)
    assert_same(
        sglang.vdn_temporal_conv_act(x, w=torch.nn.Parameter(w), heads=H, head_dim=D, l2norm=False, frame_major=True),
        vdn.temporal_conv_act(x, w, H, D, False, True),
    )
    assert_same(sglang.vdn_silu_l2norm(tokens=key, l2norm=True, per_frame=S), vdn.silu_l2norm(key, True, S))
    assert_same(
        sglang.vdn_frame_stats_prep(key, value, beta=beta, num_frames=F, tokens_per_frame=S),
        vdn.frame_stats_prep(key, value, beta.bfloat16(), F, S),
    )
    assert_same(
        sglang.vdn_linear_epilogue(readout, norm_weight=torch.nn.Parameter(weight), gate=gate.flatten(1), eps=1e-6),
        vdn.linear_epilogue(readout, weight, gate.bfloat16(), 1e-6),
    )
    with pytest.raises(ValueError, match="gate must"):  # laid out as the readout is, which no reshape mends
        sglang.vdn_linear_epilogue(readout, weight, torch.ones_like(readout), 1e-6)
    with pytest.raises(ValueError, match="per_frame must divide"):
        sglang.vdn_silu_l2norm(key, True, per_frame=S + 1)


def test_every_name_that_sglang_s_model_imports_has_its_keywords():
    """As of SGLang 1.0.1."""
    gather = "before_idx after_idx has_before has_after bridge_before bridge_after bridge out_dtype"
    keywords = {
        "delta_factors": ("device dtype head_dim", "A B alpha"),
        "frame_stats_prep": ("key value", "key value beta num_frames tokens_per_frame"),
        "gather_linear_state": ("prefix", f"prefix suffix alpha text_state {gather}"),
        "linear_epilogue": ("readout", "readout norm_weight gate eps"),
        "silu_l2norm": ("tokens", "tokens l2norm per_frame"),
        "temporal_conv_act": ("x heads head_dim", "x w heads head_dim l2norm frame_major"),
    }
    for stage, expected in keywords.items():
        functions = getattr(sglang, f"can_use_vdn_{stage}"), getattr(sglang, f"vdn_{stage}")
        assert tuple(" ".join(inspect.signature(each).parameters) for each in functions) == expected


def statistics():
    k = noise(F, H, S, D, dtype=torch.float32) / D**0.5
    return k.mT @ k, noise(F, H, D, D, dtype=torch.float32), noise(F, H, D, dtype=torch.float32).sigmoid()


@pytest.mark.parametrize("has_autocast", [False, True])
def test_the_delta_factors_are_those_of_float64(has_autocast):
    a, b, alpha = statistics()
    inverse = torch.linalg.inv(a.double() + torch.eye(D, device=DEVICE))
    with torch.autocast(a.device.type, enabled=has_autocast):
        transition, injection = sglang.vdn_delta_factors(A=a, B=b, alpha=alpha)
    assert_accurate(
        [
            against_truth("transition", transition, alpha.double().diag_embed() @ inverse, 1e-5),
            against_truth("injection", injection, b.double() @ inverse, 1e-5),
        ]
    )
    assert transition.is_contiguous()  # SGLang takes views of both.
    assert injection.is_contiguous()


def test_a_matrix_that_is_not_positive_definite_gives_nan_alone():
    a, b, alpha = statistics()
    a[1, 0] = -2 * torch.eye(D)
    for x in sglang.vdn_delta_factors(a, b, alpha):
        assert x[1, 0].isnan().all()
        assert x.isnan().sum() == D * D


def test_what_the_delta_factors_take():
    holds, (a, b, alpha) = sglang.can_use_vdn_delta_factors, statistics()
    assert holds(torch.device("cuda", 0), torch.float32, 128)
    assert not holds(torch.device("cpu"), torch.float32, 128)
    assert not holds(torch.device("cuda"), torch.bfloat16, 128)
    with pytest.raises(TypeError, match="B must be a float32 tensor"):
        sglang.vdn_delta_factors(a, b.bfloat16(), alpha)
    with pytest.raises(ValueError, match=r"alpha \[\.\.\., d\]"):
        sglang.vdn_delta_factors(a, b, alpha[0])


def gather_indices(bounds):
    lo, hi = torch.tensor(bounds, device=DEVICE).unbind(1)
    first, end = lo.clamp(min=0), (hi + 1).clamp(max=len(bounds))
    return {
        "before_idx": (first - 1).clamp(min=0),
        "after_idx": end.clamp(max=len(bounds) - 1),
        "has_before": first > 0,
        "has_after": end < len(bounds),
        "bridge_before": first,
        "bridge_after": end,
    }


def states(frames):
    prefix, suffix = noise(2, frames, H, D, D, dtype=torch.float32)
    return prefix, suffix, noise(frames, H, D, dtype=torch.float32).sigmoid()


@pytest.mark.parametrize(("bridge", "has_text"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("chunk", "radius"), [(2, 1), (0, 0), (5, 1)])
def test_the_gather_by_indices_gives_the_stage_s_bits(chunk, radius, bridge, has_text):
    bounds, tensors = vdn.window_bounds(7, chunk, radius), states(7)
    options = {"text_state": noise(H, D, D, dtype=torch.float32) if has_text else None, "out_dtype": torch.bfloat16}
    assert_same(
        sglang.vdn_gather_linear_state(*tensors, **gather_indices(bounds), bridge=bridge, **options),
        vdn.gather_linear_state(*tensors, bounds, bridge="alpha" if bridge else "none", **options),
    )


def test_the_gather_reads_its_indices_again_only_if_they_change():
    def gather():
        return sglang.vdn_gather_linear_state(*tensors, None, **indices, bridge=True, out_dtype=torch.float32)

    tensors, narrow, wide = states(7), vdn.window_bounds(7, 0, 0), vdn.window_bounds(7, 0, 2)
    indices = gather_indices(narrow)
    expected = gather()
    indices["bridge_before"] = indices["bridge_before"].clone()  # SGLang makes it anew for each call.
    with patch.object(torch.Tensor, "tolist", side_effect=AssertionError("a sync")):
        assert_same(gather(), expected)
    for name, x in gather_indices(wide).items():
        indices[name].copy_(x)
    assert_same(gather(), vdn.gather_linear_state(*tensors, wide))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bridge_after", lambda x: x - 1, "one window a frame.* frame 0 of 7"),
        ("before_idx", lambda x: x + 1, "one window a frame.* frame 1 of 7"),
        ("has_after", lambda x: x[1:], r"has_after must be \[F\] integers"),
        ("before_idx", lambda x: x.tolist(), "before_idx must be .* got list"),
    ],
)
def test_the_gather_refuses_indices_that_are_no_windows(name, change, message):
    indices = gather_indices(vdn.window_bounds(7, 0, 0))
    indices[name] = change(indices[name])
    with pytest.raises(ValueError, match=message):
        sglang.vdn_gather_linear_state(*states(7), None, **indices, bridge=True, out_dtype=torch.float32)
