"""The engine's steps on precompiled kernels. `sm90/` and `portable/` say which, and launch them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tileway.ops.block_sparse import mask_kernels, tables
from tileway.ops.block_sparse.interface import Attended, Backward, Forward, Gradients, Mask, Settings
from tileway.ops.block_sparse.schedule import Entry, Stationary, Streamed
from tileway.ops.operands import Output, reader
from tileway.runtime.launch import PER_CALL, addresses, rows


def prepare_forward(full: Entry, int8: Entry, x: Forward, settings: Settings) -> Callable[[Forward], Attended]:
    (q, k, v, gate), read = reader((x.q, x.k, x.v, x.gate))
    out, lse = Output(q, q.shape), Output(q, q.shape[:3], torch.float32)
    ungated = None if settings.ungated is None else Output(q, q.shape, settings.ungated)
    token_tables = len(q) if settings.summaries else 0 if x.mask.keys is None else len(x.mask.keys)
    attend = (int8 if settings.allows_int8 else full).prepare(
        _queries(x, settings),
        Streamed(k, v, settings.keys, x.mask.sizes is not None, token_tables, settings.summaries),
        q=rows(q),
        gate=rows(gate),
        coarse=rows(x.coarse),
        out=rows(out.meta if x.out is None else x.out),
        lse=rows(lse.meta),
        ungated=rows(ungated.meta if ungated else None),
        scale=settings.scale,
        gate_number=settings.gate_number,
        is_ungated_fp32=settings.ungated == torch.float32,
    )

    def run(each: Forward) -> Attended:
        q, k, v, gate = read((each.q, each.k, each.v, each.gate))
        result = Attended(out.new() if each.out is None else each.out, lse.new(), ungated.new() if ungated else None)
        attend(k, v, each.mask, None, addresses(q, gate, each.coarse, *result))
        return result

    return run


def prepare_backward(
    query_kernel: Entry, key_kernel: Entry, x: Backward, settings: Settings, row_max: Tensor | None = None
) -> Callable[..., Gradients]:
    """QAT's `key_kernel` takes dv's weights relative to `row_max`. Each of its calls gives that tensor too."""
    (d_out, q, k, v, out), read = reader(x[:5])
    (queries, keys, scale, *_), (bits, sizes, *_) = settings, x.mask
    gradients = dq, dk, dv = Output(q, q.shape), Output(k, k.shape), Output(v, v.shape)
    tile_sizes = tables.members(keys, q.device).counts if x.d_means else None
    for_dq, for_dk, for_dv = (
        {"rows": rows(gradient.meta), "means": rows(d_mean), "counts": tile_sizes}
        for gradient, d_mean in zip(gradients, x.d_means or (None,) * 3, strict=True)
    )
    slots = tables.schedule(queries, q.device).tokens.numel()
    new_stats = Output(q, (q.shape[0], q.shape[2], slots, 2 if row_max is None else 4), torch.float32).new

    query_pass = query_kernel.prepare(
        _queries(x, settings),
        Streamed(k, v, keys, sizes is not None),
        q=rows(q),
        d_out=rows(d_out),
        out=rows(out),
        lse=rows(x.lse),
        row_max=rows(row_max),
        dq=for_dq,
        stats=PER_CALL,
        scale=scale,
    )
    # Key tiles differ widely in how many queries chose them, so the transposed mask always comes with its counts.
    transpose = None if bits is None else mask_kernels.prepare_transpose(bits, keys.num_tiles)
    key_pass = key_kernel.prepare(
        Stationary(keys, k.shape[2], _masks(bits), has_counts=bits is not None),
        Streamed(q, d_out, queries),
        k=rows(k),
        v=rows(v),
        dk=for_dk,
        dv=for_dv,
        sizes=PER_CALL,
        volume=keys.volume,
        scale=scale,
    )

    def run(each: Backward, row_max: Tensor | None = None) -> Gradients:
        (d_out, q, k, v, out), mask = read(each[:5]), each.mask
        dq_mean, dk_mean, dv_mean = each.d_means or (None, None, None)
        d_q, d_k, d_v, stats = dq.new(), dk.new(), dv.new(), new_stats()
        query_pass(k, v, mask, None, addresses(q, d_out, out, each.lse, row_max, d_q, dq_mean, stats))
        by_key, counts = transpose(mask.bits) if transpose and mask.bits is not None else (None, None)
        key_pass(q, d_out, Mask(by_key, None, counts), stats, addresses(k, v, d_k, dk_mean, d_v, dv_mean, mask.sizes))
        return d_q, d_k, d_v

    return run


def _queries(x: Forward | Backward, settings: Settings) -> Stationary:
    return Stationary(settings.queries, x.q.shape[2], _masks(x.mask.bits), x.mask.counts is not None)


def _masks(bits: Tensor | None) -> tuple[int, int] | None:
    return None if bits is None else (bits.shape[0], bits.shape[1])
