"""Launchers of the kernels that score tiles by their means and take the best of each row. Every chip has these."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse.masks import WORD, words
from tileway.ops.operands import Output
from tileway.runtime.kernel import LANES, TYPE_NAMES, kernel
from tileway.runtime.launch import PER_CALL, Launch, rows

CUBINS = _TOPK, _SCORES = "portable/tiles/topk", "portable/tiles/scores"

_SIDE, _STEP = 128, 16  # A block's queries and keys, and the keys of one store: see scores.cu.
# The words of a row that a warp of each topk kernel keeps in registers. The warps of a block share a longer row.
_HELD, _LONG_HELD = (8, 24, 48, 96), 64


class Bonus(NamedTuple):
    """What a score gains beside the product of two means, as in scores.cu."""

    reach: float = 0.0
    bias_batch: int = 0
    radii_head: int = 0


def prepare(
    q_mean: Tensor, k_mean: Tensor, bits: Tensor, always: int, k: int, scale: float, bonus: Bonus | None = None
) -> Callable[..., None]:
    """Sets the bits of each query tile's `k` best key tiles, which follow the first `always` bits of its row.

    What it returns takes the addresses of both means and of the bit rows, and with `bonus` of the biases and the radii.
    """
    (batch, queries, heads, dim), keys, device = q_mean.shape, k_mean.shape[1], q_mean.device
    pitch = -(-keys // _STEP) * _STEP
    new_scores = Output(q_mean, (batch, heads, queries, pitch), torch.float32).new
    score = Launch(
        kernel(_SCORES, f"tile_scores_{TYPE_NAMES[q_mean.dtype]}_{dim}", device),
        batch * heads * -(-queries // _SIDE) * -(-keys // _SIDE),
        q=rows(q_mean),
        k=rows(k_mean),
        biases=PER_CALL,
        radii=PER_CALL,
        scores=PER_CALL,
        **(bonus or Bonus())._asdict(),
        heads=heads,
        sharing_heads=heads // k_mean.shape[2],
        queries=queries,
        keys=keys,
        pitch=pitch,
        scale=scale,
    )
    strides = dict(zip(("batch_stride", "head_stride", "query_stride"), bits.stride(), strict=False))
    layout = {"pitch": pitch, "k": min(k, keys), "heads": heads, "queries": queries, **strides}
    select = topk("topk_bits_fp32", device, batch * heads * queries, keys, always, **layout)

    def run(q_address: int, k_address: int, bits_address: int, biases: int = 0, radii: int = 0) -> None:
        scores = new_scores()
        score(q_address, k_address, biases, radii, scores.data_ptr())
        select(scores.data_ptr(), bits_address)

    return run


def topk(name: str, device: torch.device, count: int, length: int, always: int, /, **params: object) -> Launch:
    """A launch over `count` rows of `length` scores, which takes the addresses of the scores and of the result."""
    needed = words(always % WORD + length)
    size = next((held for held in _HELD if held >= needed), "long")
    function = kernel(_TOPK, f"{name}_{size}", device)
    if size == "long":
        function, blocks = function._replace(threads=min(-(-needed // _LONG_HELD) * LANES, function.threads)), count
    else:
        blocks = function.blocks(count * LANES)
    return Launch(function, blocks, scores=PER_CALL, out=PER_CALL, rows=count, length=length, always=always, **params)
