"""The `triton` route: each step of `reference.py` as one launch of a kernel in `kernels_triton`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import Strided, launch, strided
from tileway.kernels_triton.vdn import vdn_epilogue, vdn_gather, vdn_silu, vdn_stats_prep, vdn_temporal_conv
from tileway.ops.operands import readable
from tileway.ops.plans import as_is
from tileway.ops.vdn.stages.interface import States, Tensors
from tileway.runtime import tables


def temporal_conv_act(tensors: Tensors, l2norm: bool) -> None:
    x, weight, out = tensors
    frames, per_frame, heads, dim = x.shape
    rows = vdn_temporal_conv.CELLS // dim
    operands = _read(x), strided(out), weight, *weight.stride(), frames, per_frame, heads, int(l2norm), rows, dim
    launch(vdn_temporal_conv.vdn_temporal_conv, x.device, _programs(x, rows) // frames, *operands)


def silu_l2norm(tensors: Tensors, l2norm: bool) -> None:
    x, out = tensors
    _, per_frame, heads, dim = x.shape
    rows = vdn_silu.CELLS // dim
    operands = _read(x), strided(out), per_frame, heads, int(l2norm), rows, dim
    launch(vdn_silu.vdn_silu, x.device, _programs(x, rows), *operands)


def frame_stats_prep(tensors: Tensors) -> None:
    key, value, beta, *outs = tensors
    _, per_frame, heads, dim = key.shape
    rows = vdn_stats_prep.CELLS // dim
    operands = _read(key), _read(value), *map(strided, outs), beta, *beta.stride(), per_frame, heads, rows, dim
    launch(vdn_stats_prep.vdn_stats_prep, key.device, _programs(key, rows), *operands)


def linear_epilogue(tensors: Tensors, eps: float) -> None:
    readout, gate, weight, out = tensors
    _, per_frame, heads, dim = readout.shape
    rows = vdn_epilogue.CELLS // dim
    operands = _read(readout), _read(gate), strided(out), weight, weight.stride(0), eps, per_frame, heads, rows, dim
    launch(vdn_epilogue.vdn_epilogue, readout.device, _programs(readout, rows), *operands)


def gather_linear_state(tensors: States, ends: tuple[int, ...], is_bridged: bool) -> None:
    """The rows of a state stand where an activation has its tokens."""
    prefix, suffix, alpha, text_state, out = tensors
    frames, heads, dim = alpha.shape
    (table,) = tables.on_device(out.device, _table, ends)
    before, after = _read(prefix.transpose(1, 2)), _read(suffix.transpose(1, 2))
    text = before if text_state is None else _read(text_state[None].transpose(1, 2))  # None would compile a variant.
    operands = before, after, text, strided(out.transpose(1, 2)), table, alpha, *alpha.stride()
    sizes = frames, heads, int(text_state is not None), int(is_bridged), min(vdn_gather.CELLS // dim, dim), dim
    launch(vdn_gather.vdn_gather, out.device, frames * heads, *operands, *sizes)


prepare_temporal_conv_act, prepare_silu_l2norm = as_is(temporal_conv_act), as_is(silu_l2norm)
prepare_frame_stats_prep, prepare_linear_epilogue = as_is(frame_stats_prep), as_is(linear_epilogue)
prepare_gather_linear_state = as_is(gather_linear_state)


def _read(x: Tensor) -> Strided:
    return strided(readable(x))


def _programs(x: Tensor, rows: int) -> int:
    """One for each `rows` tokens of a frame and head."""
    frames, per_frame, heads, _ = x.shape
    return frames * -(-per_frame // rows) * heads


class _Table(NamedTuple):
    ends: Tensor


def _table(ends: tuple[int, ...]) -> _Table:
    return _Table(torch.tensor(ends, dtype=torch.int32, device="cpu"))
