"""The `triton` route: each step of `reference.py` as one launch of a kernel in `kernels_triton`."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import Strided, launch, strided
from tileway.kernels_triton.vdn import vdn_epilogue, vdn_gather, vdn_silu, vdn_stats_prep, vdn_temporal_conv
from tileway.ops.operands import readable
from tileway.ops.vdn.stages.arguments import Gather
from tileway.runtime import constants


def temporal_conv_act(x: Tensor, weight: Tensor, l2norm: bool, out: Tensor) -> None:
    frames, per_frame, heads, dim = x.shape
    rows = vdn_temporal_conv.CELLS // dim
    launch(
        vdn_temporal_conv.vdn_temporal_conv, x.device, _programs(x, rows) // frames,
        _read(x), strided(out), weight, *weight.stride(), frames, per_frame, heads, int(l2norm), rows, dim,
    )  # fmt: skip


def silu_l2norm(x: Tensor, l2norm: bool, out: Tensor) -> None:
    _, per_frame, heads, dim = x.shape
    rows = vdn_silu.CELLS // dim
    launch(
        vdn_silu.vdn_silu, x.device, _programs(x, rows),
        _read(x), strided(out), per_frame, heads, int(l2norm), rows, dim,
    )  # fmt: skip


def frame_stats_prep(key: Tensor, value: Tensor, beta: Tensor, outs: tuple[Tensor, ...]) -> None:
    _, per_frame, heads, dim = key.shape
    rows = vdn_stats_prep.CELLS // dim
    launch(
        vdn_stats_prep.vdn_stats_prep, key.device, _programs(key, rows),
        _read(key), _read(value), *map(strided, outs), beta, *beta.stride(), per_frame, heads, rows, dim,
    )  # fmt: skip


def linear_epilogue(readout: Tensor, weight: Tensor, gate: Tensor, eps: float, out: Tensor) -> None:
    _, per_frame, heads, dim = readout.shape
    rows = vdn_epilogue.CELLS // dim
    launch(
        vdn_epilogue.vdn_epilogue, readout.device, _programs(readout, rows),
        _read(readout), _read(gate), strided(out), weight, weight.stride(0), eps, per_frame, heads, rows, dim,
    )  # fmt: skip


def gather_linear_state(gather: Gather, out: Tensor) -> None:
    """The rows of a state stand where an activation has its tokens."""
    prefix, suffix, alpha, text_state, ends, is_bridged, _ = gather
    frames, heads, dim = alpha.shape
    (table,) = constants.on_device(out.device, _table, tuple(ends))
    before, after = _read(prefix.transpose(1, 2)), _read(suffix.transpose(1, 2))
    text = before if text_state is None else _read(text_state[None].transpose(1, 2))  # None would be another variant
    launch(
        vdn_gather.vdn_gather, out.device, frames * heads,
        before, after, text, strided(out.transpose(1, 2)), table, alpha, *alpha.stride(),
        frames, heads, int(text_state is not None), int(is_bridged), min(vdn_gather.CELLS // dim, dim), dim,
    )  # fmt: skip


def _read(x: Tensor) -> Strided:
    return strided(readable(x))


def _programs(x: Tensor, rows: int) -> int:
    """One for each `rows` tokens of a frame and head."""
    frames, per_frame, heads, _ = x.shape
    return frames * -(-per_frame // rows) * heads


def _table(ends: tuple[int, ...]) -> tuple[Tensor]:
    return (torch.tensor(ends, dtype=torch.int32, device="cpu"),)
