"""The stages of `tileway.vdn` under the names, keywords and predicates of `sglang.kernels.ops.diffusion`.

SGLang passes its modules' weights as they are, so those are detached here. SGLang itself is never imported.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.ops.vdn import stages
from tileway.ops.vdn.stages import gather_linear_state
from tileway.ops.vdn.stages.arguments import TAPS
from tileway.routing.hosts import fast_route_predicate

__all__ = [
    "can_use_vdn_frame_stats_prep",
    "can_use_vdn_gather_linear_state",
    "can_use_vdn_linear_epilogue",
    "can_use_vdn_silu_l2norm",
    "can_use_vdn_temporal_conv_act",
    "gather_linear_state",
    "vdn_frame_stats_prep",
    "vdn_linear_epilogue",
    "vdn_silu_l2norm",
    "vdn_temporal_conv_act",
]

# Each example is a call of one frame, one token and one head of size d.
_has_fast_conv = fast_route_predicate(
    "temporal_conv_act", lambda empty, d: (empty(1, 1, d), empty(d, TAPS), 1, d, True)
)
_has_fast_silu = fast_route_predicate("silu_l2norm", lambda empty, d: (empty(1, 1, d), True))
_has_fast_prep = fast_route_predicate(
    "frame_stats_prep", lambda empty, d: (empty(1, 1, d), empty(1, 1, d), empty(1, 1), 1, 1)
)
_has_fast_epilogue = fast_route_predicate(
    "linear_epilogue", lambda empty, d: (empty(1, 1, 1, d), empty(d), empty(1, 1, d), 1e-6)
)
_has_fast_gather = fast_route_predicate(
    "gather_linear_state", lambda empty, d: (empty(1, 1, d, d), empty(1, 1, d, d), empty(1, 1, d), [(0, 0)])
)


def can_use_vdn_temporal_conv_act(x: Tensor, heads: int, head_dim: int) -> bool:
    """Whether `x` is bf16 `[F, S, heads · head_dim]` on a GPU, with a head size that a fast route takes."""
    return _is_on_gpu(x, 3) and x.shape[2] == heads * head_dim and _has_fast_conv(x.dtype, head_dim)


def can_use_vdn_silu_l2norm(tokens: Tensor) -> bool:
    """Whether `tokens` is bf16 `[N, H, d]` on a GPU, with a head size that a fast route takes."""
    return _is_on_gpu(tokens, 3) and _has_fast_silu(tokens.dtype, tokens.shape[2])


def can_use_vdn_frame_stats_prep(key: Tensor, value: Tensor) -> bool:
    """Whether both are bf16 `[N, H, d]` on a GPU, with a head size that a fast route takes."""
    are_alike = _is_on_gpu(key, 3) and _is_on_gpu(value, 3) and key.shape == value.shape
    return are_alike and _has_fast_prep(key.dtype, key.shape[2])


def can_use_vdn_linear_epilogue(readout: Tensor) -> bool:
    """Whether `readout` is bf16 `[F, H, S, d]` on a GPU, with a head size that a fast route takes."""
    return _is_on_gpu(readout, 4) and _has_fast_epilogue(readout.dtype, readout.shape[3])


def can_use_vdn_gather_linear_state(prefix: Tensor) -> bool:
    """Whether `prefix` is fp32 `[F, H, d, d]` on a GPU, with a head size that a fast route takes."""
    is_square = _is_on_gpu(prefix, 4, torch.float32) and prefix.shape[2] == prefix.shape[3]
    return is_square and _has_fast_gather(prefix.dtype, prefix.shape[3])


def vdn_temporal_conv_act(
    x: Tensor, w: Tensor, heads: int, head_dim: int, l2norm: bool, frame_major: bool = False
) -> Tensor:
    """`tileway.vdn.temporal_conv_act`."""
    if not can_use_vdn_temporal_conv_act(x, heads, head_dim):
        raise _refusal(f"[F, S, H * d] with H = {heads} and d = {head_dim}", x=x)
    return stages.temporal_conv_act(x, _detached(w), heads, head_dim, l2norm, frame_major)


def vdn_silu_l2norm(tokens: Tensor, l2norm: bool, per_frame: int | None = None) -> Tensor:
    """`tileway.vdn.silu_l2norm`."""
    if not can_use_vdn_silu_l2norm(tokens):
        raise _refusal("[N, H, d]", tokens=tokens)
    return stages.silu_l2norm(tokens, l2norm, per_frame)


def vdn_frame_stats_prep(
    key: Tensor, value: Tensor, beta: Tensor, num_frames: int, tokens_per_frame: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`tileway.vdn.frame_stats_prep`, with `beta` first rounded to bf16 as in SGLang."""
    if not can_use_vdn_frame_stats_prep(key, value):
        raise _refusal("[N, H, d], both the same", key=key, value=value)
    return stages.frame_stats_prep(key, value, _rounded(beta), num_frames, tokens_per_frame)


def vdn_linear_epilogue(readout: Tensor, norm_weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    """`tileway.vdn.linear_epilogue`. As in SGLang, `gate` is first rounded to bf16, and may be `[N, H · d]`."""
    if not can_use_vdn_linear_epilogue(readout):
        raise _refusal("[F, H, S, d]", readout=readout)
    frames, heads, per_frame, dim = readout.shape
    is_by_token = isinstance(gate, Tensor) and (gate.shape[-1:] == (heads * dim,) or gate.shape[-2:] == (heads, dim))
    if is_by_token and gate.numel() == readout.numel():
        gate = gate.reshape(frames * per_frame, heads, dim)
    return stages.linear_epilogue(readout, _detached(norm_weight), _rounded(gate), eps)


def _is_on_gpu(x: object, axes: int, dtype: torch.dtype = torch.bfloat16) -> bool:
    return isinstance(x, Tensor) and x.is_cuda and x.dtype == dtype and x.dim() == axes


# These two pass on whatever is not a tensor, so that the stage's own validation names it.
def _detached(x: Tensor) -> Tensor:
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16() if isinstance(x, Tensor) else x


def _refusal(shape: str, **tensors: object) -> ValueError:
    given = [
        f"{x.dtype} {tuple(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        for x in tensors.values()
    ]
    return ValueError(
        f"{' and '.join(tensors)} must be bfloat16 on a CUDA device and {shape}, where d is a head size that a fast "
        f"route takes (see `tileway routes --head-dim d`), got {' and '.join(given)}. "
        "tileway.vdn takes other dtypes, devices and head sizes"
    )
