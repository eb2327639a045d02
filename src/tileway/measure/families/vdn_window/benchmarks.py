"""The benchmark of window attention, beside FlexAttention, and the targets on an H100."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Workload, bar_and_goal
from tileway.measure.dense import dense_attention
from tileway.measure.families.vdn_window import oracle
from tileway.measure.families.vsa.oracle import attention
from tileway.measure.site import has_targets
from tileway.ops.vdn.window import api

Grid = tuple[int, int, int]

GRID, HEADS, HEAD_DIM = (102, 24, 42), 14, 128
SMALL = (22, 4, 8)
FLEX_BLOCK = 128
SAMPLED_ROWS = 64
WRONG = 1e-2  # bf16 errs by about 3e-3.


def window_attention(device: torch.device) -> list[Benchmark]:
    """Chunks of 5 frames, a radius of 1, and both anchors."""
    if device.type != "cuda":
        return [Benchmark("small", "independent", partial(workload, SMALL, 2), [dense_attention(device)])]
    flex = Peer("FlexAttention", partial(_flex, GRID))
    targets = bar_and_goal("cubin", Mode.FORWARD, 1.35, 1.7, (flex.name,)) if has_targets(device) else ()
    name, modes = f"{GRID[0]} frames {HEADS} heads", (Mode.FORWARD, Mode.TRAINING)
    return [Benchmark(name, "independent", partial(workload, GRID, HEADS), [flex], modes, targets)]


def workload(grid: Grid, heads: int, device: torch.device) -> Workload:
    """`window_attention` on a video of this size."""
    tokens = math.prod(grid)
    q, k, v = (torch.randn(1, tokens, heads, HEAD_DIM, dtype=torch.bfloat16, device=device) for _ in range(3))
    rows = torch.linspace(0, tokens - 1, SAMPLED_ROWS, device=device).long()
    visible = oracle.sees(rows[:, None], torch.arange(tokens, device=device), grid=grid)
    truth, _ = attention(q[:, rows, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double(), visible[None, None])

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, rows, -1:], truth, WRONG)

    frames = torch.arange(0, tokens, tokens // grid[0])  # The first token of a frame stands for all of them.
    flops = 4.0 * q.numel() * tokens * oracle.sees(frames[:, None], frames, grid=grid).double().mean().item()
    return Workload({"q": q, "k": k, "v": v}, partial(api.window_attention, grid=grid), check, flops=flops)


def _flex(grid: Grid, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _compiled_flex(grid, q.device)(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


@cache
def _compiled_flex(grid: Grid, device: torch.device) -> Callable[..., Tensor]:
    """FlexAttention with the default window and anchors. Its block mask is built once, and not timed."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    tokens = math.prod(grid)
    # A frame is longer than a block, so a block's corners tell all. `create_block_mask` would look at every pair.
    starts = torch.arange(0, tokens, FLEX_BLOCK, device=device)
    ends = torch.stack([starts, (starts + FLEX_BLOCK).clamp(max=tokens) - 1])
    corners = oracle.sees(ends[:, None, :, None], ends[None, :, None, :], grid=grid).flatten(0, 1)
    is_whole = starts + FLEX_BLOCK <= tokens
    full = corners.all(0) & is_whole & is_whole[:, None]
    mask = BlockMask.from_kv_blocks(
        *_listed(corners.any(0) & ~full),
        *_listed(full),
        BLOCK_SIZE=FLEX_BLOCK,
        seq_lengths=(tokens, tokens),
        mask_mod=lambda _batch, _head, query, key: oracle.sees(query, key, grid=grid),
    )
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    chosen = blocks[None, None].int()
    return chosen.sum(3, dtype=torch.int32), chosen.argsort(stable=True, descending=True).int()
