"""The scans and the readout, forward and backward. `kernels_triton/vdn/states.py` says how the states are kept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import cdiv, form, launch, strided
from tileway.kernels_triton.vdn import schedules
from tileway.kernels_triton.vdn.readout import vdn_readout, vdn_readout_backward, vdn_readout_dq
from tileway.kernels_triton.vdn.scan import vdn_scan, vdn_scan_gradients
from tileway.kernels_triton.vdn.states import vdn_states_backward, vdn_states_decay
from tileway.ops.operands import dense, readable
from tileway.ops.vdn.bounds import Window
from tileway.ops.vdn.branch.interface import Memory, Readers, RecallGradients, Transitions
from tileway.routing.devices import major_of

EVERY_FRAME = Window(1, 0)  # under this window every entry of a scan is a boundary


def recall(readers: Readers, memory: Memory, out: Tensor) -> None:
    memory = _normalized(memory)
    batch, frames, heads, _ = memory.alpha.shape
    boundaries = _count_boundaries(memory)
    decays = _decays(memory)
    states = _scan(memory, memory.window, boundaries)

    # A frame is cut into as few spans as their limit allows, which are equal and hold whole steps.
    per_frame = out.shape[1] // frames
    tile = _tiles(memory).readout
    span = cdiv(per_frame, cdiv(per_frame, schedules.READOUT_SPAN) * tile.rows) * tile.rows
    programs = batch * frames * heads * cdiv(per_frame, span)
    tensors = strided(readable(readers.q)), strided(readable(readers.gate)), strided(out), states, decays
    sizes = per_frame, span, *_window(memory, boundaries)
    _launch(vdn_readout, tile, memory, programs, *tensors, *_rms_norm(readers), *sizes)


def recall_backward(d_out: Tensor, readers: Readers, memory: Memory, dq: Tensor, d_gate: Tensor) -> RecallGradients:
    memory = _normalized(memory)
    batch, frames, heads, dim = memory.alpha.shape

    # Scan again, and keep every entry. Then go back through the readout, the gather and the scans.
    decays = _decays(memory)
    states = _scan(memory, EVERY_FRAME, frames + 1)
    d_gathered, d_weight = _readout_backward(d_out, readers, memory, states, decays, dq, d_gate)
    d_boundaries, d_logs = _gather_backward(d_gathered, memory, states, decays)
    d_states = _scan(memory._replace(start=None), memory.window, _count_boundaries(memory), d_boundaries)

    # dG is no longer needed, so the carry's gradient takes its memory.
    d = Transitions(d_gathered, torch.empty_like(d_gathered))
    d_alpha = torch.empty_like(memory.alpha)
    tile = _tiles(memory).scan_gradients
    programs = batch * frames * heads * (dim // tile.width)
    tensors = states, d_states, d_logs, memory.transitions.carry, memory.alpha, *d, d_alpha
    _launch(vdn_scan_gradients, tile, memory, programs, *tensors, int(memory.is_bridged), *_window(memory, frames + 1))
    d_start = None if memory.start is None else d_states[:, :, :, 0].sum(2)
    return RecallGradients(d, d_alpha, d_start, d_weight)


def _readout_backward(
    d_out: Tensor, readers: Readers, memory: Memory, states: Tensor, decays: Tensor, dq: Tensor, d_gate: Tensor
) -> tuple[Tensor, Tensor]:
    """Fills `dq` and `d_gate`, and returns the gradients of each frame's G and of the weight."""
    batch, frames, heads, dim = memory.alpha.shape
    per_frame = dq.shape[1] // frames
    sizes = per_frame, *_window(memory, frames + 1)
    tiles = _tiles(memory)
    matrices = batch * frames * heads

    q, gate, d_rows = (strided(readable(x)) for x in (readers.q, readers.gate, d_out))
    d_readouts = strided(dq.new_empty(dq.shape, dtype=torch.bfloat16))
    row_stats = states.new_empty(batch, frames, heads, 2, per_frame)
    d_weights = torch.empty_like(memory.alpha)
    tensors = q, gate, d_rows, strided(d_gate), d_readouts, row_stats, d_weights, states, decays
    _launch(vdn_readout_backward, tiles.readout_backward, memory, matrices, *tensors, *_rms_norm(readers), *sizes)

    d_gathered = torch.empty_like(memory.transitions.write)
    dq_tensors = q, d_readouts, strided(dq), row_stats, d_gathered, states, decays
    _launch(vdn_readout_dq, tiles.dq, memory, matrices * (dim // tiles.dq.width), *dq_tensors, *sizes)
    return d_gathered, d_weights.sum((0, 1, 2))


def _gather_backward(d_gathered: Tensor, memory: Memory, states: Tensor, decays: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the boundaries' states, and of the decays' logarithms."""
    batch, frames, heads, dim = memory.alpha.shape
    boundaries = _count_boundaries(memory)
    d_boundaries = states.new_empty(batch, heads, 2, boundaries, dim, dim)
    d_logs = torch.empty_like(decays)
    width = min(schedules.STATES_BACKWARD_WIDTH, dim)
    programs = batch * heads * 2 * boundaries * (dim // width)
    operands = d_gathered, states, decays, d_boundaries, d_logs, boundaries, *_window(memory, frames + 1)
    launch(vdn_states_backward, states.device, programs, *operands, DIM=dim, WIDTH=width, num_warps=max(dim // 32, 4))
    return d_boundaries, d_logs


def _decays(memory: Memory) -> Tensor:
    batch, frames, heads, dim = memory.alpha.shape
    decays = memory.alpha.new_empty(batch, frames, heads, 2, dim)
    operands = memory.alpha, decays, int(memory.is_bridged), frames, heads, *memory.window
    launch(vdn_states_decay, decays.device, batch * frames * heads * 2, *operands, DIM=dim, num_warps=1)
    return decays


def _scan(memory: Memory, window: Window, boundaries: int, d_boundaries: Tensor | None = None) -> Tensor:
    """Returns the states at the first boundaries of `window`, or given their gradients, the gradients of all states."""
    batch, frames, heads, dim = memory.alpha.shape
    carry, write = memory.transitions
    is_backward = d_boundaries is not None
    states = carry.new_empty(batch, heads, 2, frames + 1 if is_backward else boundaries, dim, dim)
    start = carry if memory.start is None else memory.start  # None would compile another variant
    tensors = carry, memory.alpha, d_boundaries if is_backward else write, start, states
    scalars = int(memory.start is not None), frames, heads, window.chunk, window.dropped, boundaries
    tile = _tiles(memory).scan
    _launch(vdn_scan, tile, memory, batch * heads * 2 * (dim // tile.rows), *tensors, *scalars, BACKWARD=is_backward)
    return states


def _normalized(memory: Memory) -> Memory:
    """Aligns the tensors, and picks an equivalent window whose bounds are a few times the frames at most."""
    frames = memory.alpha.shape[1]
    chunk, radius, dropped = memory.window
    first_chunk = min(chunk - dropped % chunk, frames)
    chunk = min(chunk, frames)
    window = Window(chunk, min(radius, frames // chunk + 1), chunk - first_chunk)
    start = None if memory.start is None else dense(memory.start)
    return memory._replace(alpha=dense(memory.alpha), start=start, window=window)


def _count_boundaries(memory: Memory) -> int:
    """Counts the states of each scan that some frame reads."""
    chunk, radius, dropped = memory.window
    return max(cdiv(memory.alpha.shape[1] + dropped, chunk) - radius, 1)


def _window(memory: Memory, slots: int) -> tuple[int, ...]:
    """Returns the arguments that `states.WINDOW` names."""
    _, frames, heads, _ = memory.alpha.shape
    return frames, heads, *memory.window, slots


def _rms_norm(readers: Readers) -> tuple[Tensor, int, float]:
    return readers.weight, form(readers.weight), float(readers.eps)


def _tiles(memory: Memory) -> schedules.RecallTiles:
    return schedules.recall_tiles(major_of(memory.alpha.device), memory.alpha.shape[3])


def _launch(
    kernel: Any, tile: schedules.RecallTile, memory: Memory, programs: int, *operands: object, **flags: bool
) -> None:
    """Only the kernel's main loop is pipelined, so the stages go to it as a constant and not as an option."""
    sizes = memory.alpha.shape[3], tile.rows, tile.width, tile.stages
    launch(kernel, memory.alpha.device, programs, *operands, *sizes, **flags, num_warps=tile.warps, num_stages=1)
