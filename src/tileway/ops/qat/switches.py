"""When the kernels that are tuned for long sequences apply, and the variables that turn them off."""

from __future__ import annotations

import torch

from tileway.routing import variables

LONG = 16_384  # tokens
_OPTIMIZED = "FASTVIDEO_ATTN_QAT_SM100_OPTIMIZED"
_EXACT = "FASTVIDEO_ATTN_QAT_FWD_EXACT_M"


def is_long(q_len: int, k_len: int) -> bool:
    """Whether the lengths are those that `triton_long` and the 64x128 backward are meant for."""
    return q_len == k_len >= LONG


def long_route_off() -> list[str]:
    """The variables that switch `triton_long` off."""
    return _off("TILEWAY_QAT_LONG", _OPTIMIZED) + ([_EXACT] if exact_statistics() else [])


def exact_statistics() -> bool:
    """Whether FastVideo's entry saves the statistics of `kv_tile=32`, whatever tile gave the output."""
    return variables.switch(_EXACT)


def wide_backward_off() -> list[str]:
    """The variables that keep the Triton backward on 64x64 tiles."""
    return _off("TILEWAY_QAT_WIDE_BACKWARD", "FASTVIDEO_ATTN_QAT_SM100_WIDE_BWD", _OPTIMIZED)


def wide_backward(q_len: int, k_len: int, dim: int, dtype: torch.dtype, causal: bool) -> bool:
    """Whether the Triton backward takes 64x128 tiles."""
    return not wide_backward_off() and not causal and dtype == torch.bfloat16 and dim == 128 and is_long(q_len, k_len)


def _off(*names: str) -> list[str]:
    return [name for name in names if not variables.switch(name, default=True)]
