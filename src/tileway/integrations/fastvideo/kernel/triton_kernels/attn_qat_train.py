"""FastVideo's entry to 4-bit quantisation-aware attention.

Its tests patch and call the private functions here, so `attention` reaches them through this module's globals.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tileway.integrations.fastvideo.qat import ops, options
from tileway.integrations.fastvideo.sparse import qkv_by_token
from tileway.kernels_triton.qat import qat_schedules
from tileway.ops.qat import arguments, switches
from tileway.routing import forced, variables


def is_sm100(device: torch.device | None = None) -> bool:
    """Whether this GPU, by default the current one, has compute capability 10.0."""
    is_gpu = torch.cuda.is_available() if device is None else torch.device(device).type == "cuda"
    return is_gpu and torch.cuda.get_device_capability(device) == (10, 0)


def _sm100_exact_m_enabled() -> bool:
    return switches.exact_statistics()


def _consumer_blackwell_join_qat_pv_enabled() -> bool:
    """The switch changes no bit in FastVideo, and nothing here."""
    return variables.switch("FASTVIDEO_ATTN_QAT_SM120_JOIN_QAT_PV", default=True)


def _use_sm100_optimized_qat(
    device: torch.device,
    head_dim: int,
    causal: bool,
    is_qat: bool,
    fake_quant_p: bool,
    two_level_quant_p: bool,
    use_global_sf_p: bool,
) -> bool:
    """Whether the mode is `fast` by default."""
    has_modes = options.has_modes(head_dim, causal, is_qat, fake_quant_p, two_level_quant_p, use_global_sf_p)
    return has_modes and is_sm100(device)


def _select_sm100_forward_config(n_ctx_q: int, n_ctx_kv: int, mode: str) -> tuple[int, int, int, int]:
    """FastVideo's queries, keys, warps and stages. Only the keys are arithmetic, and only they are followed here."""
    tokens = max(n_ctx_q, n_ctx_kv)
    if mode == "reference" or tokens <= options.SHORT:
        return 32, 32, 4, 5 if tokens < switches.LONG else 4
    return (128, 128, 8, 3) if mode == "fast" else (64, 32, 4, 4)


def _sm100_long_sequence_route(qlen: int, kvlen: int, dtype: torch.dtype, optimized: bool, mode: str) -> bool:
    """Whether the selector may choose `triton_long`."""
    is_tuned = optimized and mode == "fast" and dtype == torch.bfloat16
    return is_tuned and switches.is_long(qlen, kvlen) and not switches.long_route_off()


def _select_sm100_backward_blocks(qlen: int, kvlen: int) -> tuple[int, int]:
    """The Triton backward's queries and keys, for non-causal bf16 at head size 128."""
    return 64, 128 if switches.wide_backward(qlen, kvlen, 128, torch.bfloat16, False) else 64


def _sm100_backward_launch_config(block_n: int, dtype: torch.dtype) -> tuple[tuple[int, int], tuple[int, int]]:
    """The warps and stages of that backward's two kernels on SM100."""
    is_wide = block_n == 128 and dtype == torch.bfloat16
    dq, dkdv = qat_schedules.dq(10, 128, is_wide), qat_schedules.dkdv(10, 128, is_wide)
    return (dq.warps, dq.stages), (dkdv.warps, dkdv.stages)


class _attention(torch.autograd.Function):  # noqa: N801
    """Takes `[batch, heads, seq, dim]` tensors, `causal`, `sm_scale`, and then the fields of `options.Flags`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, sm_scale: float, *values: bool) -> Tensor:
        flags, trains = options.parse_flags(values), any(ctx.needs_input_grad[:3])
        qkv = qkv_by_token(q, k, v)
        qkv, settings = arguments.qat_attention(*qkv, causal=bool(causal), scale=sm_scale, kv_tile=32, dv=options.dv())
        (_, qlen, _, dim), kvlen, dtype = qkv[0].shape, k.shape[2], qkv[0].dtype
        if flags.smooth_k:
            keys = qkv[1].transpose(1, 2)
            qkv = qkv[0], (keys - keys.mean((0, 1, 2), keepdim=True)).transpose(1, 2), qkv[2]
        if ctx.needs_input_grad[2]:
            options.warn_of_lost_dv(flags, settings.dv, kvlen)

        facts = dim, causal, flags.IS_QAT, flags.fake_quant_P, flags.two_level_quant_P, flags.use_global_sf_P
        optimized = dtype == torch.bfloat16 and options.has_modes(*facts)
        mode = options.mode(default="fast" if _use_sm100_optimized_qat(q.device, *facts) else "reference")
        kv_tile = _select_sm100_forward_config(qlen, kvlen, mode)[1] if optimized else 32
        long = _sm100_long_sequence_route(qlen, kvlen, dtype, optimized, mode)

        ctx.flags, ctx.forced, ctx.unused = flags, forced(), (None,) * (2 + len(values))
        ctx.settings = settings._replace(kv_tile=kv_tile)
        rounded = ops.operands(qkv, flags)
        out, high_precision, lse, row_max = ops.attend(rounded, ctx.settings, flags, trains, long, ctx.forced)
        if trains:
            if kv_tile != 32 and _sm100_exact_m_enabled():
                ctx.settings = settings
                *_, lse, row_max = ops.attend(rounded, settings, flags, trains, False, ctx.forced)
            high_precision = high_precision if flags.IS_QAT and flags.use_high_prec_o else out
            saved = *(rounded if flags.use_qat_qkv_backward else qkv), row_max, high_precision, lse
            ctx.save_for_backward(*(x.transpose(1, 2) for x in saved))
        return out.transpose(1, 2).detach()  # Autograd would not let the caller write to a view.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, row_max, high_precision, lse = (x.transpose(1, 2) for x in ctx.saved_tensors)
        schedule: tuple[int, ...] = ()
        if q.dtype == torch.bfloat16 and q.shape[3] == 128 and not ctx.settings.causal:
            _, keys = _select_sm100_backward_blocks(q.shape[1], k.shape[1])
            dq, dkdv = _sm100_backward_launch_config(keys, q.dtype)
            schedule = keys, *dq, *dkdv
        tensors = d_out.transpose(1, 2), q, k, v, high_precision, lse, row_max
        gradients = ops.attend_backward(tensors, ctx.settings, ctx.flags, schedule, ctx.forced)
        return *(x.transpose(1, 2) for x in gradients), *ctx.unused


attention: Callable[..., Tensor] = _attention.apply
