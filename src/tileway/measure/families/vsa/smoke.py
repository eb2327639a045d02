"""The family's smoke checks: small, ragged, forward and backward, and the forward in 8 bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_int8_bound, against_plain, against_truth
from tileway.measure.cases import Check
from tileway.measure.families.vsa import oracle

BATCH, HEADS = 2, 2
GRID, PREFIX, TOPK = (5, 9, 11), (70, 3), 3
NEAR_TIE = 1e-2  # Scores come from means rounded to 16 bits, so a route may swap tiles whose scores are this close.


@dataclass(frozen=True)
class Variant:
    """What kernels are specialised on."""

    dtype: torch.dtype
    head_dim: int
    tile: tuple[int, int, int]

    @property
    def block(self) -> int:
        """The tile's volume."""
        return math.prod(self.tile)

    def noise(self, tokens: int, device: torch.device) -> Tensor:
        """A random activation."""
        return torch.randn(BATCH, tokens, HEADS, self.head_dim).to(device, self.dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}, head size {self.head_dim}, block {self.block}"


# Each costs Triton a round of compilations, so this is every value once or twice, not every combination.
VARIANTS = (
    Variant(torch.bfloat16, 128, (4, 4, 4)),
    Variant(torch.bfloat16, 64, (4, 4, 8)),
    Variant(torch.bfloat16, 128, (4, 8, 8)),
    Variant(torch.float16, 64, (4, 4, 4)),
)


def _vsa(variant: Variant, device: torch.device) -> list[Deviation]:
    tiles = oracle.tile_of_token(GRID, variant.tile, PREFIX).to(device)
    inputs = {name: variant.noise(len(tiles), device) for name in ("q", "k", "v", "gate")}
    ours = partial(tileway.vsa, grid=GRID, tile=variant.tile, prefix=PREFIX, topk=TOPK)
    _, mask = ours(inputs["q"], inputs["k"], inputs["v"], gate=inputs["gate"], return_mask=True)
    truth = partial(oracle.vsa, grid=GRID, tile=variant.tile, prefix=PREFIX, mask=mask)
    # A forward that saves nothing for a backward may be another kernel.
    (inference,) = against_plain(ours, truth, inputs, backward=False)
    return [
        *_judge_choice(mask, inputs["q"], inputs["k"], tiles),
        replace(inference, name="out without grad"),
        *against_plain(ours, truth, inputs),
        *against_int8_bound(ours, truth, inputs),
    ]


def _judge_choice(mask: Tensor, q: Tensor, k: Tensor, tiles: Tensor) -> list[Deviation]:
    first = int(tiles[sum(PREFIX)])
    q, k = (oracle.tile_means(x.double(), tiles).transpose(1, 2)[:, :, first:] for x in (q, k))
    scores, chosen = q @ k.mT, mask[:, :, first:, first:]
    expected = torch.ones_like(mask)
    expected[:, :, first:, first:] = oracle.topk_mask(chosen.float(), TOPK)
    taken = scores.masked_fill(~chosen, -math.inf).topk(TOPK).values
    return [
        against_truth("the count of chosen tiles", mask, expected, 0),
        against_truth("the choice of tiles", taken, scores.topk(TOPK).values, NEAR_TIE),
    ]


def _ragged_blocks(variant: Variant, device: torch.device) -> tuple[Tensor, Tensor]:
    """Blocks whose padding holds NaN, and their sizes."""
    sizes = torch.tensor([variant.block, 1, 0, variant.block - 1, 37], dtype=torch.int32, device=device)
    padding = (torch.arange(variant.block, device=device) >= sizes[:, None]).flatten()
    return variant.noise(len(padding), device).masked_fill(padding[:, None, None], math.nan), sizes


def _block_sparse_attention(variant: Variant, device: torch.device) -> list[Deviation]:
    (k, sizes), (v, _) = _ragged_blocks(variant, device), _ragged_blocks(variant, device)
    mask = (torch.rand(BATCH, HEADS, 3, len(sizes)) < 0.5).to(device)
    mask[0, 0, 0], mask[0, 0, 1] = False, True
    ours, truth = (
        partial(function, mask=mask, block=variant.block, kv_sizes=sizes, return_lse=True)
        for function in (tileway.block_sparse_attention, oracle.block_sparse_attention)
    )
    inputs = {"q": variant.noise(3 * variant.block, device), "k": k, "v": v}
    return [*against_plain(ours, truth, inputs), *against_int8_bound(ours, truth, inputs)]


def _block_mean(variant: Variant, device: torch.device) -> list[Deviation]:
    x, sizes = _ragged_blocks(variant, device)
    ours, truth = (
        partial(function, block=variant.block, sizes=sizes) for function in (tileway.block_mean, oracle.block_mean)
    )
    return against_plain(ours, truth, {"x": x})


def _topk_mask(dtype: torch.dtype, columns: int, k: int, device: torch.device) -> list[Deviation]:
    scores = torch.randn(BATCH, HEADS, 5, columns)
    scores[:, :, 0] = scores[:, :, 0].round()  # Ties.
    scores[:, :, 1, ::2] = math.nan
    scores[:, :, 2, 3:] = -math.inf
    scores = scores.to(dtype)
    return [against_truth("the mask", tileway.topk_mask(scores.to(device), k), oracle.topk_mask(scores, k), 0)]


def _on_variants(run: Callable[[Variant, torch.device], list[Deviation]]) -> list[Check]:
    return [Check(str(variant), partial(run, variant)) for variant in VARIANTS]


VSA = _on_variants(_vsa)
BLOCK_SPARSE_ATTENTION = _on_variants(_block_sparse_attention)
BLOCK_MEAN = _on_variants(_block_mean)
TOPK_MASK = [
    Check("float32, 144 of 1440", partial(_topk_mask, torch.float32, 1440, 144)),
    Check("bfloat16, 20 of 37", partial(_topk_mask, torch.bfloat16, 37, 20)),
]
