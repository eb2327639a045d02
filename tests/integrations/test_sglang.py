"""SGLang's names for the VDN stages. Fake CUDA tensors show what the predicates do on a machine with no GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tileway
from support.routes import HAS_GPU, only
from support.tensors import assert_same, noise
from tileway import vdn
from tileway.integrations import sglang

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
