"""The scans and the readout. `kernels_triton/vdn_states.py` says how states are kept."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import form, launch, strided
from tileway.kernels_triton.vdn import vdn_scan_schedules as schedules
from tileway.kernels_triton.vdn.vdn_readout import vdn_readout
from tileway.kernels_triton.vdn.vdn_readout_backward import vdn_readout_backward
from tileway.kernels_triton.vdn.vdn_readout_dq import vdn_readout_dq
from tileway.kernels_triton.vdn.vdn_scan import vdn_scan
from tileway.kernels_triton.vdn.vdn_scan_gradients import vdn_scan_gradients
from tileway.kernels_triton.vdn.vdn_states_backward import vdn_states_backward
from tileway.kernels_triton.vdn.vdn_states_decay import vdn_states_decay
from tileway.ops.operands import dense, readable
from tileway.ops.vdn.bounds import Window
from tileway.ops.vdn.branch.interface import Memory, Readers, RecallGradients, Transitions
from tileway.routing.devices import major_of

EVERY_FRAME = Window(1, 0)


def recall(readers: Readers, memory: Memory, out: Tensor) -> None:
    (batch, frames, heads, dim), memory = memory.alpha.shape, _prepared(memory)
    boundaries, per_frame, tile = _boundaries(memory), out.shape[1] // frames, _tiles(memory).readout
    decays, states = _decays(memory), _scanned(memory, memory.window, boundaries)
    pieces = -(-per_frame // schedules.PIECE)
    span = -(-per_frame // (pieces * tile.rows)) * tile.rows
    launch(
        vdn_readout, out.device, batch * frames * heads * -(-per_frame // span),
        strided(readable(readers.q)), strided(readable(readers.gate)), strided(out), states, decays,
        readers.weight, form(readers.weight), float(readers.eps), per_frame, span,
        frames, heads, *memory.window, boundaries,
        dim, tile.rows, tile.width, tile.stages, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip


def recall_backward(d_out: Tensor, readers: Readers, memory: Memory, dq: Tensor, d_gate: Tensor) -> RecallGradients:
    (batch, frames, heads, dim), memory, device = memory.alpha.shape, _prepared(memory), dq.device
    decays, states = _decays(memory), _scanned(memory, EVERY_FRAME, frames + 1)
    d_gathered, d_weight = _readout_backward(d_out, readers, memory, states, decays, dq, d_gate)

    boundaries, window = _boundaries(memory), (frames, heads, *memory.window, frames + 1)
    d_boundaries, d_logs = states.new_empty(batch, heads, 2, boundaries, dim, dim), torch.empty_like(decays)
    strip = min(schedules.STRIP, dim)
    launch(
        vdn_states_backward, device, batch * heads * 2 * boundaries * (dim // strip),
        d_gathered, states, decays, d_boundaries, d_logs, boundaries, *window, dim, strip, num_warps=max(dim // 32, 4),
    )  # fmt: skip
    d_states = _scanned(memory._replace(start=None), memory.window, boundaries, d_boundaries)

    d, d_alpha = Transitions(d_gathered, torch.empty_like(d_gathered)), torch.empty_like(memory.alpha)  # dG is spent
    tile = _tiles(memory).gradients
    launch(
        vdn_scan_gradients, device, batch * frames * heads * (dim // tile.width),
        states, d_states, d_logs, memory.transitions.carry, memory.alpha, *d, d_alpha, int(memory.is_bridged), *window,
        dim, tile.rows, tile.width, tile.stages, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return RecallGradients(d, d_alpha, None if memory.start is None else d_states[:, :, :, 0].sum(2), d_weight)


def _readout_backward(
    d_out: Tensor, readers: Readers, memory: Memory, states: Tensor, decays: Tensor, dq: Tensor, d_gate: Tensor
) -> tuple[Tensor, Tensor]:
    """Fills `dq` and `d_gate`, and returns the gradients of each frame's G and of the weight."""
    (batch, frames, heads, dim), tiles = memory.alpha.shape, _tiles(memory)
    q, gate, d_rows = (strided(readable(x)) for x in (readers.q, readers.gate, d_out))
    per_frame, d_readouts = dq.shape[1] // frames, strided(dq.new_empty(dq.shape, dtype=torch.bfloat16))
    notes, window = states.new_empty(batch, frames, heads, 2, per_frame), (frames, heads, *memory.window, frames + 1)
    d_gathered, d_weights = torch.empty_like(memory.transitions.write), torch.empty_like(memory.alpha)
    tile = tiles.readout_backward
    launch(
        vdn_readout_backward, dq.device, batch * frames * heads,
        q, gate, d_rows, strided(d_gate), d_readouts, notes, d_weights, states, decays,
        readers.weight, form(readers.weight), float(readers.eps), per_frame, *window,
        dim, tile.rows, tile.width, tile.stages, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    tile = tiles.dq
    launch(
        vdn_readout_dq, dq.device, batch * frames * heads * (dim // tile.width),
        q, d_readouts, strided(dq), notes, d_gathered, states, decays, per_frame, *window,
        dim, tile.rows, tile.width, tile.stages, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return d_gathered, d_weights.sum((0, 1, 2))


def _prepared(memory: Memory) -> Memory:
    """With aligned tensors, and an equivalent window whose bounds are a few times the frames at most."""
    frames, (chunk, radius, dropped) = memory.alpha.shape[1], memory.window
    first_chunk, chunk = min(chunk - dropped % chunk, frames), min(chunk, frames)
    window = Window(chunk, min(radius, frames // chunk + 1), chunk - first_chunk)
    start = None if memory.start is None else dense(memory.start)
    return memory._replace(alpha=dense(memory.alpha), start=start, window=window)


def _boundaries(memory: Memory) -> int:
    """How many states of each scan some frame reads."""
    chunk, radius, dropped = memory.window
    return max(-(-(memory.alpha.shape[1] + dropped) // chunk) - radius, 1)


def _decays(memory: Memory) -> Tensor:
    (batch, frames, heads, dim), alpha = memory.alpha.shape, memory.alpha
    decays = alpha.new_empty(batch, frames, heads, 2, dim)
    launch(
        vdn_states_decay, alpha.device, batch * frames * heads * 2,
        alpha, decays, int(memory.is_bridged), frames, heads, *memory.window, dim, num_warps=1,
    )  # fmt: skip
    return decays


def _scanned(memory: Memory, window: Window, boundaries: int, d_boundaries: Tensor | None = None) -> Tensor:
    """The states at the first boundaries of `window`, or given their gradients, the gradients of all states."""
    (batch, frames, heads, dim), (carry, write) = memory.alpha.shape, memory.transitions
    is_backward, tile = d_boundaries is not None, _tiles(memory).scan
    states = carry.new_empty(batch, heads, 2, frames + 1 if is_backward else boundaries, dim, dim)
    launch(
        vdn_scan, carry.device, batch * heads * 2 * (dim // tile.rows),
        carry, memory.alpha, d_boundaries if is_backward else write, carry if memory.start is None else memory.start,
        states, int(memory.start is not None), frames, heads, window.chunk, window.dropped, boundaries,
        dim, tile.rows, tile.width, tile.stages, is_backward, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return states


def _tiles(memory: Memory) -> schedules.Tiles:
    return schedules.tiles(major_of(memory.alpha.device), memory.alpha.shape[3])
