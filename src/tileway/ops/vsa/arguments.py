"""Checks each public function's arguments, and returns them as its torch operator takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops import library, validate
from tileway.ops.block_sparse.tiling import VOLUMES, Tiling, checked_tiling, checked_video

SCORES = (*validate.FLOATS, *validate.INDICES)


class Vsa(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    mask: Tensor | None
    gate_number: float  # stands for `gate` when that is None
    grid: tuple[int, ...]
    tile: tuple[int, ...]
    prefix: tuple[int, ...]
    sparsity: float | None
    topk: int | None
    scale: float

    @property
    def tiling(self) -> Tiling:
        return Tiling(tuple(self.grid), tuple(self.tile), tuple(self.prefix))

    @property
    def is_gated(self) -> bool:
        return self.gate is not None or self.gate_number != 0


class BlockSparse(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor
    kv_sizes: Tensor | None
    block: int
    scale: float


def vsa(
    q: Any,
    k: Any,
    v: Any,
    *,
    grid: Any,
    sparsity: Any = None,
    topk: Any = None,
    mask: Any = None,
    gate: Any = 0.0,
    tile: Any = (4, 4, 4),
    prefix: Any = (),
    scale: Any = None,
    return_mask: Any = False,
    precision: Any = "full",
) -> Vsa:
    validate.flag("return_mask", return_mask)
    tiling = checked_tiling(grid, tile, prefix)
    q, k, v = checked_video(q, k, v, tiling)
    given = [name for name, value in (("sparsity", sparsity), ("topk", topk), ("mask", mask)) if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of sparsity, topk and mask, got {' and '.join(given) or 'none'}")
    if sparsity is not None:
        sparsity = validate.share("sparsity", sparsity)
    elif topk is not None:
        topk = min(validate.integer("topk", topk, least=1), tiling.num_video_tiles)
    else:
        _check_mask(mask, q, tiling.num_tiles, tiling.num_tiles)
    if isinstance(gate, Tensor):
        gate = validate.shaped("gate", validate.autocast(gate), (q.dtype,), q, q.shape, "q's shape; or pass a number")
        number = 0.0
    else:
        gate, number = None, validate.number("gate", gate)
    scale = validate.scale(scale, q)
    _check_precision("vsa", precision, q=q, k=k, v=v, gate=gate)
    return Vsa(q, k, v, gate, mask, number, tiling.grid, tiling.box, tiling.prefix, sparsity, topk, scale)


@library.without_autocast
def vsa_operator(call: Vsa, precision: str) -> None:
    """A traced graph can be called with other shapes than it was checked with, and the kernels trust them."""
    layout: dict[str, Any] = {"grid": call.grid, "tile": call.tile, "prefix": call.prefix}
    choice = {"sparsity": call.sparsity, "topk": call.topk, "mask": call.mask}
    gate = call.gate_number if call.gate is None else call.gate
    vsa(call.q, call.k, call.v, gate=gate, precision=precision, **layout, **choice)


def block_sparse_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    *,
    block: Any = 64,
    kv_sizes: Any = None,
    scale: Any = None,
    return_lse: Any = False,
    precision: Any = "full",
) -> BlockSparse:
    validate.flag("return_lse", return_lse)
    q, k, v = validate.qkv(q, k, v)
    block = validate.integer("block", block, least=1)
    if block not in VOLUMES:
        raise ValueError(f"block must be 64, 128 or 256, got {block}")
    key_blocks = _blocks("k", k, block)
    _check_mask(mask, q, _blocks("q", q, block), key_blocks)
    _check_sizes("kv_sizes", kv_sizes, k, key_blocks)
    _check_precision("block_sparse_attention", precision, q=q, k=k, v=v)
    return BlockSparse(q, k, v, mask, kv_sizes, block, validate.scale(scale, q))


def block_mean(x: Any, *, block: Any = 64, sizes: Any = None) -> tuple[Tensor, Tensor | None, int]:
    x, block = validate.activation("x", x), validate.integer("block", block, least=1)
    _check_sizes("sizes", sizes, x, _blocks("x", x, block))
    return x, sizes, block


def topk_mask(scores: Any, k: Any) -> tuple[Tensor, int]:
    scores = validate.tensor("scores", scores, SCORES)
    if scores.dim() == 0:
        raise ValueError("scores must have at least one axis, got a tensor with none")
    return scores.detach(), min(validate.integer("k", k, least=0), scores.shape[-1])


def int8_has_no_gradients(operation: str) -> RuntimeError:
    """The error of a graph that was traced for inference, and is then given an input that requires grad."""
    return RuntimeError(
        f'{operation} with precision="int8" is inference only, but an input requires grad: '
        "call it under torch.no_grad(), or detach"
    )


def _check_precision(operation: str, precision: Any, **tensors: Tensor | None) -> None:
    if validate.choice("precision", precision, validate.PRECISIONS) == "int8":
        validate.no_gradients(f'{operation} with precision="int8"', **tensors)


def _blocks(name: str, x: Tensor, block: int) -> int:
    if x.shape[1] % block:
        raise ValueError(f"{name}'s length must be a multiple of block={block}, got shape {tuple(x.shape)}")
    return x.shape[1] // block


def _check_mask(mask: Any, q: Tensor, query_tiles: int, key_tiles: int) -> None:
    got = tuple(validate.tensor("mask", mask, (torch.bool,), q.device).shape)
    batch, _, heads, _ = q.shape
    if got[2:] != (query_tiles, key_tiles) or (got[0] != 1 and got[0] != batch) or (got[1] != 1 and got[1] != heads):
        raise ValueError(
            f"mask must have shape ({batch} or 1, {heads} or 1, {query_tiles}, {key_tiles}) "
            f"as [batch, heads, query tiles, key tiles], got {got}"
        )


def _check_sizes(name: str, sizes: Any, x: Tensor, blocks: int) -> None:
    if sizes is not None:
        validate.shaped(name, sizes, validate.INDICES, x, (blocks,), "one size for each block")
