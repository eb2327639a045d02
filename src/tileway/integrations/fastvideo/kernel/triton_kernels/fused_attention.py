"""Plain attention, under FastVideo's older name for it."""

from __future__ import annotations

from torch import Tensor

from . import attn_qat_train


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, sm_scale: float, warp_specialize: bool = True) -> Tensor:
    """`attn_qat_train.attention` without `smooth_k` and without `IS_QAT`."""
    return attn_qat_train.attention(q, k, v, causal, sm_scale, True, False, warp_specialize, False)
