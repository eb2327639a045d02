"""What FastVideo's flags and variables ask for."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from tileway.routing import variables

SHORT = 2048  # Up to this many tokens, every mode takes 32 keys at a time.
LOSSY = 4096  # From this many keys on, `dv="normalized"` rounds most weights to zero.
SIDE = 32  # The tiles and slabs that share a second scale have this side.
# How weights are rounded: not at all, by `fq`, or by `fq` after scaling by the maximum of a tile's row or of a tile.
UNROUNDED, PLAIN, BY_ROW, BY_TILE = range(4)


class Flags(NamedTuple):
    """The arguments after `sm_scale`, with FastVideo's names, order and defaults."""

    use_qat_qkv_backward: bool = True
    smooth_k: bool = True
    warp_specialize: bool = True
    IS_QAT: bool = True
    two_level_quant_P: bool = True  # noqa: N815
    fake_quant_P: bool = True  # noqa: N815
    use_high_prec_o: bool = False
    smooth_q: bool = False
    use_global_sf_P: bool = True  # noqa: N815
    use_global_sf_QKV: bool = True  # noqa: N815


def parse_flags(values: Sequence[object]) -> Flags:
    if len(values) > len(Flags._fields):
        raise TypeError(f"attention takes at most {len(Flags._fields)} flags after sm_scale, got {len(values)}")
    flags = Flags(*[bool(value) for value in values])
    if flags.smooth_q:
        raise ValueError("smooth_q must be False, got True: FastVideo's own backward fails with it too")
    return flags


def rounding(flags: Flags, *, backward: bool = False) -> int:
    if not flags.IS_QAT or (backward and not flags.fake_quant_P):
        return UNROUNDED
    return BY_ROW if flags.two_level_quant_P else BY_TILE if flags.use_global_sf_P else PLAIN


def is_native(flags: Flags) -> bool:
    """Whether this is the arithmetic of `tileway.qat_attention`, once k is smoothed."""
    is_plain = rounding(flags, backward=True) == PLAIN and not flags.use_global_sf_QKV
    return is_plain and flags.use_qat_qkv_backward and flags.use_high_prec_o


def has_modes(dim: int, causal: bool, is_qat: bool, rounds_p: bool, scales_rows: bool, scales_tiles: bool) -> bool:
    """Whether the mode counts for a bf16 call. Otherwise `kv_tile` is 32."""
    is_usual = dim == 128 and is_qat and rounds_p and not (causal or scales_rows or scales_tiles)
    return is_usual and variables.switch("FASTVIDEO_ATTN_QAT_SM100_OPTIMIZED", default=True)


def mode(default: str) -> str:
    return variables.choice("FASTVIDEO_ATTN_QAT_FWD_MODE", default)


def dv() -> str:
    return variables.choice("TILEWAY_QAT_DV", "normalized")


def warn_of_lost_dv(flags: Flags, dv: str, keys: int) -> None:
    """A second scale lifts the weights, so only plain rounding loses them."""
    is_lossy = dv == "normalized" and keys >= LOSSY and rounding(flags, backward=True) == PLAIN
    if is_lossy and not torch.compiler.is_compiling():  # A warning would break the graph.
        _warn_once()


@cache
def _warn_once() -> None:
    warnings.warn(
        f"FastVideo's Attn-QAT rounds normalised weights for dV, and from about {LOSSY} keys most of them become zero, "
        "so most of dV does too. tileway does the same by default. Set TILEWAY_QAT_DV=row_max to keep the gradient.",
        stacklevel=5,
    )
