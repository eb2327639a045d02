"""Regroups queries and keys into blocks of similar tokens, in plain PyTorch with no host sync.

Two keys are alike if the queries give them much the same scores, and two queries if they give the keys much the same.
So each token is reduced to its coordinates in a low-rank sketch of the scores. The tokens are then halved again and
again, as in a k-d tree, until each part is one block.

Tokens are kept as *slots*: `[batch, heads, blocks · BLOCK]`, each slot's token or -1.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from tileway.ops.attention.interface import BLOCK, Layout, Operands, Sparsity

RANK = 16  # the features of a token
SKETCH_SAMPLES = 256  # of the queries, and of the keys, of each KV head
AXIS_SAMPLES = 128  # of each part that is halved
AXIS_ITERATIONS = 4


def regroup(x: Operands, sparsity: Sparsity) -> tuple[Tensor, Tensor]:
    """The slots of the queries and of the keys, as int32."""
    queries, keys = in_order(x.q, sparsity.queries), in_order(x.k, sparsity.keys, x.key_mask)
    if sparsity.keys.ordinary_blocks == 0:
        return queries, keys
    ordinary_queries, ordinary_keys = (slots[..., sparsity.keys.exact_blocks * BLOCK :] for slots in (queries, keys))
    of_queries, of_keys = _projections(_sample(x.q, ordinary_queries), _sample(x.k, ordinary_keys))
    ordinary_queries.copy_(_bisect(_features(x.q, of_queries), ordinary_queries))
    ordinary_keys.copy_(_bisect(_features(x.k, of_keys), ordinary_keys))
    return queries, keys


def in_order(x: Tensor, layout: Layout, key_mask: Tensor | None = None) -> Tensor:
    """The slots before any regrouping: the visible ordinary tokens keep their order, and the empty slots come last."""
    tokens = torch.arange(layout.tokens, dtype=torch.int32, device=x.device)[None]
    if key_mask is not None:
        tokens = tokens.masked_fill(~key_mask, -1)
    prefix, ordinary, suffix = torch.split(tokens, [layout.prefix, layout.ordinary_tokens, layout.suffix], dim=1)
    if key_mask is not None:
        ordinary = ordinary.gather(1, ordinary.clamp(max=0).argsort(dim=1, descending=True, stable=True))
    parts = torch.cat([prefix, suffix], dim=1), ordinary
    slots = torch.cat([pad(part, (0, -part.shape[1] % BLOCK), value=-1) for part in parts], dim=1)
    return slots[:, None].expand(len(x), x.shape[2], -1).clone(memory_format=torch.contiguous_format)


def rows(x: Tensor, slots: Tensor) -> Tensor:
    """The slots' rows of a `[batch, seq, heads, dim]` tensor, as `[batch, heads, slots, dim]`, or zeros."""
    return gather(x.transpose(1, 2), slots.clamp(min=0)).masked_fill_(slots[..., None] < 0, 0)


def chunks(length: int) -> list[slice]:
    """At most eight runs of whole blocks, so that a widened copy of one run is much smaller than its tensor."""
    step = max(math.ceil(length / (8 * BLOCK)), 16) * BLOCK
    return [slice(start, start + step) for start in range(0, length, step)]


def gather(x: Tensor, index: Tensor) -> Tensor:
    """Picks rows of `[batch, heads, rows, dim]` with `[batch, heads, some]`."""
    return x.gather(2, index.long()[..., None].expand(-1, -1, -1, x.shape[3]))


def _spread(counts: Tensor, samples: int) -> Tensor:
    """For each count, one place in each of `samples` equal ranges below it.

    The place within a range moves on by the golden ratio, since a fixed stride could hit one column of a video.
    """
    index = torch.arange(samples, device=counts.device)
    return (index * 233 + index * 144 % 233) * counts[..., None] // (samples * 233)


def _sample(x: Tensor, slots: Tensor) -> Tensor:
    """Some rows of each head, from the slots that are filled."""
    tokens = slots.gather(2, _spread((slots >= 0).sum(2), min(SKETCH_SAMPLES, x.shape[1])))
    return _finite(rows(x, tokens).float())


def _projections(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """From the samples, `[batch, heads, dim, RANK]` for each side: what turns a token into its features."""
    group = queries.shape[1] // keys.shape[1]
    index = torch.arange(queries.shape[2], device=queries.device)
    queries = torch.unflatten(queries, 1, (-1, group))[:, :, index % group, index]  # The heads of a group take turns.
    keys = keys - keys.mean(2, keepdim=True)  # Softmax ignores what all keys have in common.

    # Subspace iteration on the scores `queries @ keys.mT`, which are never formed, from some of their columns.
    left = _orthonormal(queries @ keys[:, :, :: math.ceil(keys.shape[2] / RANK)].mT)
    right = _orthonormal(keys @ (queries.mT @ left))
    return (keys.mT @ right).repeat_interleave(group, dim=1), queries.mT @ left


def _orthonormal(x: Tensor) -> Tensor:
    """Gram-Schmidt on the columns, since `torch.linalg.qr` would sync. A column of zeros stays so."""
    basis = []
    for index in range(x.shape[3]):
        basis.append(column := normalize(x[..., index, None], dim=2))
        x = x - column * (column.mT @ x)
    return torch.cat(basis, dim=3)


def _features(x: Tensor, projection: Tensor) -> Tensor:
    """fp32 `[batch, heads, seq, RANK]`. Those of a hidden key have no effect."""
    features = projection.new_empty(len(x), x.shape[2], x.shape[1], projection.shape[3])
    for run in chunks(x.shape[1]):
        tokens = x[:, run].transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        features[:, :, run] = _finite(tokens @ projection)
    return features


def _bisect(features: Tensor, slots: Tensor) -> Tensor:
    """Halves every part along an axis of its own, until each is one block. The empty slots stay last."""
    blocks, filled = slots.shape[2] // BLOCK, (slots >= 0).sum(2, keepdim=True)
    block = torch.arange(blocks, device=slots.device)
    start, size = block.new_zeros(1), block.new_full((1,), blocks)  # of each part, in blocks
    for _ in range((blocks - 1).bit_length()):
        # Find each part's axis on a sample of its tokens. A part with none reads anything, and is not reordered.
        counts = (filled - start * BLOCK).clamp(min=0).minimum(size * BLOCK)
        places = (start[:, None] * BLOCK + _spread(counts, AXIS_SAMPLES)).clamp(max=slots.shape[2] - 1)
        axes = _axis(_features_of(features, slots.gather(2, places.flatten(2)), AXIS_SAMPLES))

        # Sort each part's tokens along it.
        part = torch.searchsorted(start, block, right=True) - 1
        along = _features_of(features, slots, BLOCK) @ axes[:, :, part].mT
        order = _finite(along.flatten(2)).masked_fill(slots < 0, math.inf).argsort(dim=2, stable=True)
        slots = slots.gather(2, order.gather(2, part[order // BLOCK].argsort(dim=2, stable=True)))

        # The left half takes the odd block.
        left = (size + 1) // 2
        start, size = torch.stack([start, start + left], 1).flatten(), torch.stack([left, size - left], 1).flatten()
    return slots


def _features_of(features: Tensor, slots: Tensor, run: int) -> Tensor:
    """`[batch, heads, runs, run, RANK]`. An empty slot gets those of token 0."""
    return torch.unflatten(gather(features, slots.clamp(min=0)), 2, (-1, run))


def _axis(x: Tensor) -> Tensor:
    """`[…, 1, RANK]`: a direction along which these tokens spread widely, by two-means from the farthest of them."""
    x -= x.mean(-2, keepdim=True)
    axis = x.take_along_dim(torch.linalg.vector_norm(x, dim=-1, keepdim=True).argmax(-2, keepdim=True), dim=-2)
    for _ in range(AXIS_ITERATIONS):
        axis = (axis @ x.mT).sign() @ x
    return axis


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)
