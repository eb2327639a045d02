"""The definition of each stage, in PyTorch. Activations are `[F, S, H, d]`, and the copy into `out` rounds them."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import pad

from tileway.ops.plans import as_is
from tileway.ops.vdn.heads import FLOOR, activated, widened
from tileway.ops.vdn.stages.arguments import TAPS
from tileway.ops.vdn.stages.interface import States, Tensors


def temporal_conv_act(tensors: Tensors, l2norm: bool) -> None:
    x, weight, out = tensors
    padded = _wide(pad(x, (0, 0, 0, 0, 0, 0, TAPS // 2, TAPS // 2)))
    taps, total = weight.to(padded.dtype).view(*x.shape[2:], TAPS), padded.new_zeros(x.shape)
    for tap in range(TAPS):
        total.addcmul_(padded[tap : tap + len(x)], taps[..., tap])
    silu_l2norm((total, out), l2norm)


def silu_l2norm(tensors: Tensors, l2norm: bool) -> None:
    x, out = tensors
    out.copy_(activated(_wide(x), l2norm))


def frame_stats_prep(tensors: Tensors) -> None:
    key, value, beta, *outs = tensors
    keys = _wide(key)
    betas = beta[..., None].to(keys.dtype)
    for out, result in zip(outs, (key, keys, keys * betas, _wide(value) * betas), strict=True):
        out.copy_(result)


def linear_epilogue(tensors: Tensors, eps: float) -> None:
    readout, gate, weight, out = tensors
    r = _wide(readout)
    out.copy_(r * (r.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.to(r.dtype) * gate)


def gather_linear_state(tensors: States, ends: tuple[int, ...], is_bridged: bool) -> None:
    prefix, suffix, alpha, text_state, out = tensors
    beyond = prefix.new_zeros(prefix.shape[1:]) if text_state is None else text_state
    # In fp32, the roundings of a long product of values near 1 all lean the same way.
    decays = alpha.double().clamp_min(FLOOR)[:, :, None]
    for t, (lo, hi) in enumerate(zip(ends[::2], ends[1::2], strict=True)):
        left = (prefix[lo - 1] if lo > 0 else beyond).double()
        right = (suffix[hi + 1] if hi < len(out) - 1 else beyond).double()
        out[t] = left * decays[lo : t + 1].prod(0) + right * decays[t : hi + 1].prod(0) if is_bridged else left + right


prepare_temporal_conv_act, prepare_silu_l2norm = as_is(temporal_conv_act), as_is(silu_l2norm)
prepare_frame_stats_prep, prepare_linear_epilogue = as_is(frame_stats_prep), as_is(linear_epilogue)
prepare_gather_linear_state = as_is(gather_linear_state)


def _wide(x: Tensor) -> Tensor:
    """Contiguous too, so that no layout changes the order of a sum."""
    return widened(x.contiguous())
