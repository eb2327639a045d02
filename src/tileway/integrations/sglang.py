"""The stages of `tileway.vdn` under the names, keywords and predicates of `sglang.kernels.ops.diffusion`.

SGLang passes its modules' weights as they are, so those are detached here. SGLang itself is never imported.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tileway.ops.vdn import stages
from tileway.ops.vdn.stages import gather_linear_state
from tileway.ops.vdn.stages.arguments import TAPS
from tileway.routing.hosts import fast_route_predicate
from tileway.runtime import torch_compat

__all__ = [
    "can_use_vdn_delta_factors",
    "can_use_vdn_frame_stats_prep",
    "can_use_vdn_gather_linear_state",
    "can_use_vdn_linear_epilogue",
    "can_use_vdn_silu_l2norm",
    "can_use_vdn_temporal_conv_act",
    "gather_linear_state",
    "vdn_delta_factors",
    "vdn_frame_stats_prep",
    "vdn_gather_linear_state",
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

# For each live `before_idx`: the tensors that came with it, their versions, and the windows that they describe.
_known_windows: Any = WeakIdKeyDictionary()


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


def can_use_vdn_delta_factors(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the statistics are fp32 on a GPU. Any head size will do."""
    return torch.device(device).type == "cuda" and dtype == torch.float32 and head_dim > 0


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


def vdn_delta_factors(A: Tensor, B: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:  # noqa: N803 - SGLang's keywords
    """`diag(alpha) (I + A)⁻¹` and `B (I + A)⁻¹`, by PyTorch's Cholesky factorisation and with no check on the host.

    Both are NaN for a matrix whose `I + A` is not positive definite.
    """
    for name, x in {"A": A, "B": B, "alpha": alpha}.items():
        if not isinstance(x, Tensor) or x.dtype != torch.float32:
            raise TypeError(f"{name} must be a float32 tensor, got {_described(x)}")
    if A.dim() < 2 or A.shape[-1] != A.shape[-2] or B.shape != A.shape or alpha.shape != A.shape[:-1]:
        given = ", ".join(map(_described, (A, B, alpha)))
        raise ValueError(f"A and B must be [..., d, d] and alpha [..., d], got {given}")
    with torch.autocast(A.device.type, enabled=False):
        identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
        factor, failure = torch.linalg.cholesky_ex(A + identity)
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        inverse = (root.mT @ root).masked_fill(failure[..., None, None] != 0, torch.nan)
        return alpha[..., None] * inverse, B @ inverse


def vdn_gather_linear_state(
    prefix: Tensor,
    suffix: Tensor,
    alpha: Tensor,
    text_state: Tensor | None,
    *,
    before_idx: Tensor,
    after_idx: Tensor,
    has_before: Tensor,
    has_after: Tensor,
    bridge_before: Tensor,
    bridge_after: Tensor,
    bridge: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    """`tileway.vdn.gather_linear_state`, with each frame's window given as tensors of indices.

    The stage takes windows on the host. SGLang keeps the first four tensors for each layout, so they are read once,
    with a sync. The two of the bridge follow from those, and are checked only then.
    """
    if not isinstance(bridge, bool):
        raise TypeError(f"bridge must be True or False, got {bridge!r}")
    indices = {"before_idx": before_idx, "after_idx": after_idx, "has_before": has_before, "has_after": has_after}
    indices |= {"bridge_before": bridge_before, "bridge_after": bridge_after}
    for name, x in indices.items():
        if not isinstance(x, Tensor) or x.is_floating_point() or x.dim() != 1 or x.shape != before_idx.shape:
            raise ValueError(f"{name} must be [F] integers or booleans, got {_described(x)}")
    bounds, bridging = _windows(*indices.values()), "alpha" if bridge else "none"
    return gather_linear_state(
        prefix, suffix, alpha, bounds, bridge=bridging, text_state=text_state, out_dtype=out_dtype
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _windows(*indices: Tensor) -> list[tuple[int, int]]:
    """The bounds that `vdn_gather_linear_state`'s six tensors describe."""
    kept = indices[:4]
    facts = [(id(x), None if x.is_inference() else torch_compat.version(x)) for x in kept]
    _, known, bounds = _known_windows.get(kept[0], ((), None, []))
    if known == facts:
        return list(bounds)
    frames, bounds = len(kept[0]), []
    rows = zip(*(x.tolist() for x in indices), strict=True)
    for frame, (before, after, has_before, has_after, first, end) in enumerate(rows):
        window = before + 1 if has_before else 0, after if has_after else frames
        if (first, end) != window or (has_before and before < 0) or (has_after and after >= frames):
            raise ValueError(
                "the indices must describe one window a frame, with before_idx + 1 == bridge_before (0 without a frame "
                f"before) and after_idx == bridge_after (F without one after), but frame {frame} of {frames} has "
                f"before_idx {before}, bridge_before {first}, after_idx {after} and bridge_after {end}"
            )
        bounds.append((first, end - 1))
    # The entry holds the other tensors, so that no new tensor can take the id of one.
    _known_windows[kept[0]] = [x for x in kept if x is not kept[0]], facts, bounds
    return bounds


def _is_on_gpu(x: object, axes: int, dtype: torch.dtype = torch.bfloat16) -> bool:
    return isinstance(x, Tensor) and x.is_cuda and x.dtype == dtype and x.dim() == axes


# These two pass on whatever is not a tensor, so that the stage's own validation names it.
def _detached(x: Tensor) -> Tensor:
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16() if isinstance(x, Tensor) else x


def _described(x: object) -> str:
    return f"{x.dtype} {tuple(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__


def _refusal(shape: str, **tensors: object) -> ValueError:
    given = map(_described, tensors.values())
    return ValueError(
        f"{' and '.join(tensors)} must be bfloat16 on a CUDA device and {shape}, where d is a head size that a fast "
        f"route takes (see `tileway routes --head-dim d`), got {' and '.join(given)}. "
        "tileway.vdn takes other dtypes, devices and head sizes"
    )
