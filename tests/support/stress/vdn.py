"""Random calls of the VDN family."""

import torch

from support import vdn_branch, vdn_stages, vdn_window
from support.stress import rules
from support.stress.trial import Trial
from tileway.measure.families.vdn_branch.shapes import CONVS
from tileway.measure.families.vdn_branch.smoke import GRADIENT_LIMIT, OUT_LIMIT
from tileway.ops.vdn.bounds import ANCHORS
from tileway.ops.vdn.branch.interface import RULES

# A readout of fewer tokens can cancel to almost nothing, and the RMS norm then magnifies every rounding.
LEAST_TOKENS = 8


def window(dice):
    batch, heads = dice.size(2, small=1), dice.size(3, small=1)
    frames, dim = dice.size(20, small=5), dice.engine_dim()
    height = dice.size(5, small=3)
    grid = frames, height, dice.size(1600 // (batch * heads * frames * height), small=7)
    sample = vdn_window.window(
        grid,
        dice.among(0, dice.size(300, small=20), (3, 0, 17)),
        batch=batch,
        heads=heads,
        dim=dim,
        dtype=dice.half(),
        anchors=dice.choice(ANCHORS),
        scale=dice.scale(dim),
        **_reach(dice),
    )
    return Trial(sample, rules.attention)


def branch(dice):
    batch, heads = dice.size(2, small=1), dice.size(3, small=1)
    frames = dice.size(70 if dice.chance(0.03) else 10, small=4)
    height = dice.size(9, small=3)
    grid = frames, height, dice.size(1000 // (batch * heads * frames * height), -(-LEAST_TOKENS // height), small=3)
    convs_left_out = CONVS if dice.is_small else dice.among((), (), CONVS, CONVS[:2], CONVS[2:])
    sample = vdn_branch.flat(
        grid,
        batch=batch,
        heads=heads,
        **_kind(dice),
        without=(*convs_left_out, *dice.among((), ("text_state",))),
        anchors=dice.choice(ANCHORS),
        rule=dice.choice(RULES),
        bridge=dice.among("alpha", "none"),
        **_reach(dice),
        **dice.some(0.3, eps=1e-3),
    )
    return Trial(_retyped(dice, sample, "beta", "text_state", "norm_weight", *CONVS), _recalled)


def prompt(dice):
    tokens, batch, heads = dice.size(300, LEAST_TOKENS, small=40), dice.size(2, small=1), dice.size(3, small=2)
    sample = vdn_branch.prompt(tokens, batch=batch, heads=heads, rule=dice.choice(RULES), **_kind(dice))
    return Trial(_retyped(dice, sample, "beta"), _recalled)


def _recalled(results, expected):
    """A row may err five times as much as the family lets a whole tensor."""
    limits = {name: 5 * (OUT_LIMIT if name == "out" else GRADIENT_LIMIT) for name in expected}
    return {name: rules.rows(results[name], x, limits[name], floor=1) for name, x in expected.items()}


def _kind(dice):
    dim = dice.variant(16, 16, 32) if dice.is_small else dice.variant(128, 64, 32)
    return {"dim": dim, "dtype": dice.variant(torch.bfloat16, torch.float16)}


def _retyped(dice, sample, *names):
    """These tensors may have any floating-point type. In Triton that can make another kernel."""
    tensors = {name: x for name, x in sample.tensors.items() if name in names}
    return sample.given(**{name: x.to(dice.variant(x.dtype, dice.floating())) for name, x in tensors.items()})


def _reach(dice):
    return {"chunk": dice.among(0, 1, 2, 3, 5), "radius": dice.among(0, 0, 1, 1, 2)}


def _tokens(dice):
    """The arguments of a stage's sample."""
    frames, heads, dim = dice.size(48, small=4), dice.size(7, small=2), dice.among(16, 32, 64, 128, 128, 256)
    return frames, dice.size(300_000 // (frames * heads * dim), small=9), heads, dim, dice.half()


def _stage(dice, make, name):
    """The cubins take this one tensor in any floating-point type."""
    sample = make(*_tokens(dice))
    return sample.given(**dice.some(**{name: sample.tensors[name].to(dice.floating())}))


def conv(dice):
    sample = _stage(dice, vdn_stages.conv, "weight")
    return Trial(sample.given(l2norm=dice.chance(), frame_major=dice.chance()), rules.rounded_once)


def silu(dice):
    sample = vdn_stages.silu(*_tokens(dice))
    return Trial(sample.given(l2norm=dice.chance(), **dice.some(per_frame=None)), rules.rounded_once)


def prep(dice):
    sample = _stage(dice, vdn_stages.prep, "beta")

    def rule(results, expected):
        return rules.same_bits(results, {name: x.float().to(results[name].dtype) for name, x in expected.items()})

    return Trial(sample, rule)


def epilogue(dice):
    return Trial(_stage(dice, vdn_stages.epilogue, "weight").given(eps=dice.among(1e-6, 0.5)), rules.rounded_once)


def gather(dice):
    frames, heads, dim = dice.size(30, small=5), dice.size(3), dice.variant(32, 16, 64)
    sample = vdn_stages.gather(frames, heads, dim, has_text=dice.chance(), **_reach(dice))
    dtype = dice.variant(torch.float32, dice.floating())
    sample = _retyped(dice, sample, "alpha", "text_state").given(
        **{name: sample.inputs[name].to(dtype) for name in ("prefix", "suffix")},
        bridge=dice.among("alpha", "none"),
        **dice.some(0.3, bounds=[(t - dice.size(frames, 0), t + dice.size(frames, 0)) for t in range(frames)]),
        out_dtype=dice.among(None, dice.variant(dtype, dice.floating())),
    )
    return Trial(sample, rules.rounded_once)


CALLS = {
    "window_attention": (window, 6),
    "linear_branch": (branch, 4),
    "text_state": (prompt, 1),
    "temporal_conv_act": (conv, 3),
    "silu_l2norm": (silu, 2),
    "frame_stats_prep": (prep, 1),
    "linear_epilogue": (epilogue, 2),
    "gather_linear_state": (gather, 1),
}
