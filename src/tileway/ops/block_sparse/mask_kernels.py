"""Launchers of the kernels that pack and transpose masks, and that order the groups by them. Every chip has these."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tileway.ops.block_sparse.masks import words
from tileway.ops.operands import Output
from tileway.runtime.kernel import LANES, kernel
from tileway.runtime.launch import PER_CALL, Launch

CUBINS = _PACK, _TRANSPOSE, _ORDER = (
    "portable/block_sparse/mask_bits",
    "portable/block_sparse/mask_transpose",
    "portable/block_sparse/group_order",
)


def prepare_pack(mask: Tensor) -> Callable[[Tensor], Tensor]:
    batch, heads, rows, columns = mask.shape
    new_bits = Output(mask, (batch, heads, rows, words(columns)), torch.int32).new
    function = kernel(_PACK, "mask_bits", mask.device)
    launch = Launch(
        function,
        function.blocks(batch * heads * rows * LANES),
        mask=PER_CALL,
        bits=PER_CALL,
        **dict(zip(("batch_stride", "head_stride", "row_stride", "column_stride"), mask.stride(), strict=True)),
        batch=batch,
        heads=heads,
        rows=rows,
        columns=columns,
    )

    def run(each: Tensor) -> Tensor:
        bits = new_bits()
        launch(each.data_ptr(), bits.data_ptr())
        return bits

    return run


def prepare_transpose(bits: Tensor, columns: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Turns bit rows `[B, H, rows, words]` into `[B, H, columns, words]`, and counts the rows that select each column.

    Bits past the last row are zero.
    """
    batch, heads, rows, strips = bits.shape
    new_transposed = Output(bits, (batch, heads, columns, words(rows))).new
    new_counts = Output(bits, (batch, heads, columns)).new
    function = kernel(_TRANSPOSE, "mask_transpose", bits.device)
    launch = Launch(
        function,
        function.blocks(batch * heads * strips * LANES),
        bits=PER_CALL,
        transposed=PER_CALL,
        counts=PER_CALL,
        masks=batch * heads,
        rows=rows,
        columns=columns,
    )

    def run(each: Tensor) -> tuple[Tensor, Tensor]:
        transposed, counts = new_transposed(), new_counts()
        launch(each.data_ptr(), transposed.data_ptr(), counts.data_ptr())
        return transposed, counts

    return run


def prepare_order(masks: int, rows: int, tiles: Tensor) -> Callable[[Tensor], Tensor]:
    """From each row's count of bits to each mask's groups, longest first, so that no long one is left to run alone.

    This also pairs groups of like length. The sort is stable, which keeps the parts of a large tile together.
    """
    groups = len(tiles)
    new_order = Output(tiles, (masks, groups)).new
    function = kernel(_ORDER, "group_order", tiles.device)
    blocks = masks * function.blocks(groups)
    launch = Launch(function, blocks, counts=PER_CALL, order=PER_CALL, tiles=tiles, rows=rows, groups=groups)

    def run(counts: Tensor) -> Tensor:
        order = new_order()
        launch(counts.data_ptr(), order.data_ptr())
        return order

    return run
