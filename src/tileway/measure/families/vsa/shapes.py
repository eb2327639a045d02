"""Synthetic inputs of production shapes, and a check of `vsa` that is cheap at that size."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.families.vsa import oracle

SMOOTHING = 8.0  # The Gaussian's width in tokens.
SAMPLED_TILES = 8
WRONG = 2e-2  # bf16 errs by about 3e-3, and one wrong key tile among 144 by about 1e-1.


@dataclass(frozen=True)
class Shape:
    """The shape of one model's attention call, with tiles of 4×4×4."""

    name: str
    grid: tuple[int, int, int]
    heads: int
    sparsity: float
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16

    @property
    def tiles(self) -> int:
        """How many tiles cover the grid."""
        return math.prod(math.ceil(size / 4) for size in self.grid)

    @property
    def topk(self) -> int:
        """How many key tiles each query tile takes."""
        return max(math.ceil((1 - self.sparsity) * self.tiles), 1)

    def noise(self, tokens: int, device: torch.device) -> Tensor:
        """A random activation."""
        return torch.randn(1, tokens, self.heads, self.head_dim, dtype=self.dtype, device=device)

    def inputs(self, device: torch.device, *, smooth: bool = False, even: bool = False) -> dict[str, Tensor]:
        """q, k, v and gate. In plain noise the small edge tiles have the noisiest means, and are chosen most often.

        When `even`, q and k gain a random vector for each tile, so that every tile is as likely to be chosen.
        When `smooth`, neighbouring tiles mostly choose the same keys, as in real video.
        """
        tensors = {name: self.noise(math.prod(self.grid), device) for name in ("q", "k", "v", "gate")}
        if even:
            tiles = oracle.tile_of_token(self.grid).to(device)
            for name in "qk":
                tensors[name] += self.noise(self.tiles, device)[:, tiles]
        return {name: self._smoothed(x) for name, x in tensors.items()} if smooth else tensors

    def useful_flops(self, q: Tensor, k: Tensor) -> float:
        """The arithmetic of `vsa`'s sparse branch, counting only the real queries and keys of the chosen tiles."""
        tiles = oracle.tile_of_token(self.grid).to(q.device)
        q_means, k_means = (oracle.tile_means(x, tiles)[0].transpose(0, 1).float() for x in (q, k))
        chosen, sizes = (q_means @ k_means.mT).topk(self.topk).indices, tiles.bincount()
        return 4.0 * self.head_dim * (sizes[:, None] * sizes[chosen]).sum().item()

    def _smoothed(self, x: Tensor) -> Tensor:
        blurred = x
        for axis, size in enumerate(self.grid):
            places = torch.arange(size, device=x.device)
            kernel = torch.exp(-0.5 * ((places[:, None] - places) / SMOOTHING) ** 2)
            kernel = torch.nn.functional.normalize(kernel, dim=1)  # Keeps the variance at 1.
            blurred = kernel.to(x.dtype) @ blurred.reshape(math.prod(self.grid[:axis]), size, -1)
        return blurred.reshape(x.shape).contiguous()

    def checker(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Callable[[Tensor], Deviation]:
        """A judge of `vsa`'s output, by a few query tiles worked out in float64.

        It takes the tiles whose last chosen key leads the runner-up by most. No rounding changes their choice, so
        any implementation can be judged without asking for its mask.
        """
        tiles = oracle.tile_of_token(self.grid).to(q.device)
        q_means, k_means, v_means = (oracle.tile_means(x.double(), tiles)[0].transpose(0, 1) for x in (q, k, v))
        scores = q_means @ k_means.mT * self.head_dim**-0.5
        ranked = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).topk(self.topk + 1).values
        lead = (ranked[..., -2] - ranked[..., -1]) / scores.norm(dim=-1)

        places, truths = [], []
        for row in lead.flatten().topk(SAMPLED_TILES).indices.tolist():
            head, tile = divmod(row, self.tiles)
            tokens = (tiles == tile).nonzero().flatten()
            visible = oracle.topk_mask(scores[head, tile], self.topk)[tiles].view(1, 1, 1, -1)
            q_head, k_head, v_head = (x[:, :, head, None].double() for x in (q, k, v))
            sparse, _ = oracle.attention(q_head[:, tokens], k_head, v_head, visible)
            coarse = scores[head, tile].softmax(dim=0) @ v_means[head]
            places.append((tokens, head))
            truths.append(sparse[0, :, 0] + gate[0, tokens, head].double() * coarse)

        def check(out: Tensor) -> Deviation:
            rows = torch.cat([out[0, tokens, head] for tokens, head in places])
            return against_truth("out", rows, torch.cat(truths), WRONG)

        return check


WAN_1_3B = Shape("Wan 1.3B", (21, 30, 52), heads=12, sparsity=0.8)
WAN_14B = Shape("Wan 14B", (21, 45, 80), heads=40, sparsity=0.9)
# FlashInfer's VSA kernel takes no more than 64 key tiles for each query tile.
TOP_64 = Shape("Wan 14B top 64", WAN_14B.grid, WAN_14B.heads, sparsity=0.956)
H3 = Shape("H3", (37, 24, 42), heads=56, sparsity=0.9)
# Each query takes as many tiles as in Wan 14B.
LONG = Shape("10x Wan 14B, 2 heads", (210, 45, 80), heads=2, sparsity=0.9887)
TINY = Shape("512 tokens", (8, 8, 8), heads=2, sparsity=0.8)  # The GPU waits for the host at this size.
SMALL = Shape("small", (9, 14, 18), heads=2, sparsity=0.8, head_dim=64, dtype=torch.float32)


def typical_shape(device: torch.device) -> Shape:
    """Wan at 480p on a GPU, and something small on a CPU."""
    return WAN_1_3B if device.type == "cuda" else SMALL
