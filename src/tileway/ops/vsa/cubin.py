"""The `cubin` route: launchers of the kernels in kernels_cuda/portable/tiles/."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tileway.ops.block_sparse import choice_kernels, tables
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import Output, reader
from tileway.ops.vsa.interface import Choice, Gate, Gated, Tiled, Top, padded_choice
from tileway.runtime.kernel import TYPE_NAMES, kernel
from tileway.runtime.launch import PER_CALL, Launch, addresses, rows

MEAN, MEAN_BACKWARD = "portable/tiles/mean", "portable/tiles/mean_backward"
GATE_BACKWARD = "portable/tiles/gate_backward"

_COLUMN, _TURNS = 8, 4  # The values in a column, and the threads that share it: see columns.cuh.


def prepare_mean(tensors: Tiled, tiling: Tiling) -> Callable[[Tiled], Tensor]:
    xs, read = reader(tensors[0])
    (batch, _, heads, dim), absent = xs[0].shape, (None,) * (3 - len(xs))
    means = Output(xs[0], (len(xs), batch, tiling.num_tiles, heads, dim))
    launch = _by_columns(
        MEAN, "tile_mean", xs[0], means, tiling, xs=[rows(x) for x in (*xs, *absent)], means=PER_CALL, batch=batch
    )

    def run(each: Tiled) -> Tensor:
        xs, result = read(each[0]), means.new()
        launch(each[1], *xs, *absent, result)
        return result

    return run


def prepare_mean_backward(tensors: Tiled, tiling: Tiling) -> Callable[[Tiled], Tensor]:
    (d_mean,), read = reader(tensors[0])
    dx = Output(d_mean, (d_mean.shape[0], tiling.num_tokens, *d_mean.shape[2:]))
    per_tile = Output(d_mean, d_mean.shape)
    launch = _by_columns(
        MEAN_BACKWARD, "tile_mean_backward", d_mean, per_tile, tiling, d_mean=rows(d_mean), dx=rows(dx.meta)
    )

    def run(each: Tiled) -> Tensor:
        result = dx.new()
        launch(each[1], *read(each[0]), result)
        return result

    return run


def prepare_gate_backward(x: Gated, gate: Gate) -> Callable[[Gated], tuple[Tensor, Tensor | None]]:
    (d_out, factors), read = reader(x[:2])
    d_coarse, d_gate = Output(d_out, x.coarse.shape), Output(d_out, d_out.shape) if gate.has_gradient else None
    launch = _by_columns(
        GATE_BACKWARD,
        "gate_backward",
        d_out,
        d_coarse,
        gate.tiling,
        d_out=rows(d_out),
        gate=rows(factors),
        coarse=PER_CALL,
        d_coarse=PER_CALL,
        d_gate=rows(d_gate.meta if d_gate else None),
        gate_number=gate.number,
    )

    def run(each: Gated) -> tuple[Tensor, Tensor | None]:
        results = d_coarse.new(), d_gate.new() if d_gate else None
        launch(None, *read(each[:2]), each.coarse, *results)
        return results

    return run


def _by_columns(
    cubin: str, name: str, x: Tensor, per_tile: Output, tiling: Tiling, /, **params: object
) -> Callable[..., None]:
    """A launch over the columns of `per_tile`, which is `[…, tiles, H, D]`. It takes the sizes, then its tensors."""
    function, columns = kernel(cubin, f"{name}_{TYPE_NAMES[x.dtype]}", x.device), per_tile.meta.numel() // _COLUMN
    tokens, counts = tables.members(tiling, x.device)
    tiles = {"tokens": tokens, "counts": counts, "sizes": PER_CALL, "columns": columns}
    tiles |= {"tiles": tiling.num_tiles, "volume": tiling.volume, "heads": x.shape[2], "dim": x.shape[3]}
    launch = Launch(function, function.blocks(columns * _TURNS), tiles=tiles, **params)
    return lambda sizes, *tensors: launch(*addresses(counts if sizes is None else sizes, *tensors))


def prepare_topk(scores: Tensor, k: int) -> Callable[[Tensor], Tensor]:
    length, new_mask = scores.shape[-1], Output(scores, scores.shape, torch.bool).new
    bit_rows = dict.fromkeys(("heads", "queries", "batch_stride", "head_stride", "query_stride"))
    name, count = f"topk_bools_{TYPE_NAMES[scores.dtype]}", scores.numel() // length
    launch = choice_kernels.topk(name, scores.device, count, length, 0, pitch=length, k=min(k, length), **bit_rows)

    def run(each: Tensor) -> Tensor:
        dense, mask = each.contiguous(), new_mask()
        launch(dense.data_ptr(), mask.data_ptr())
        return mask

    return run


@padded_choice
def prepare_choice(tensors: Choice, top: Top) -> Callable[[Choice], None]:
    means, bits = tensors
    q_mean, k_mean, into = top.views(means, bits)
    choose = choice_kernels.prepare(q_mean, k_mean, into, top.always, top.k, top.scale)
    q_offset, k_offset = q_mean.data_ptr() - means.data_ptr(), k_mean.data_ptr() - means.data_ptr()
    into_offset = into.data_ptr() - bits.data_ptr()

    def run(each: Choice) -> None:
        start = each[0].data_ptr()
        choose(start + q_offset, start + k_offset, each[1].data_ptr() + into_offset)

    return run
