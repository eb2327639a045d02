"""The `cubin` route: launchers of the kernels in kernels_cuda/portable/decode/."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from tileway.ops.decode.interface import MAX_KEYS, Parts, Run, Settings, Tensors
from tileway.ops.decode.splits import LEAST_CHUNK, Splits, splits
from tileway.ops.operands import ALIGNMENT, Output, copy, copy_reason, through_copies
from tileway.ops.plans import picker
from tileway.runtime import counters
from tileway.runtime.kernel import TYPE_NAMES, kernel, multiprocessors
from tileway.runtime.launch import PER_CALL, Launch, addresses, divisor, scalars

ATTENTION, MERGE = "portable/decode/attention", "portable/decode/merge_attention"

ROWS, WARPS, WIDTH, EXTRA, STEP, CHUNK = 16, 8, 128, 4, 16, 8  # as in attention.cu and its headers
LEAST_ROWS = 4  # For 128 heads on 64 keys it takes 3.6 µs, against 4.1 with 2 rows, 3.8 with 8 and 4.7 with 16.
EXCHANGE_BYTES = 16 * 1024
MERGE_CHANNELS = 8  # to a thread


def is_transposed(tensors: Tensors) -> bool:
    """Whether the kernel can read `v` in place as a view of a `[B, Hkv, D, N]` cache: four keys at a time."""
    v, is_paged = tensors.v, tensors.page_table is not None
    steps = [v.stride(axis) for axis in (0, 2, 3) if v.shape[axis] > 1]
    start = v.storage_offset() if v.is_meta else v.data_ptr() // v.element_size()
    is_aligned = not any(step % 4 for step in (start, *steps, v.shape[1] if is_paged else 0))
    return v.stride(1) == 1 and v.stride(3) != 1 and is_aligned


def copy_reasons(tensors: Tensors) -> dict[str, str]:
    """Why the kernel cannot use a tensor in place, by its name. It takes `CHUNK` channels at a time, also of fp8."""
    named = {name: getattr(tensors, name) for name in ("q", "k", "v", "out", "k_new", "v_new")}
    if is_transposed(tensors):
        del named["v"]
    reasons = {name: copy_reason(x, CHUNK * x.itemsize) for name, x in named.items() if x is not None}
    return {name: reason for name, reason in reasons.items() if reason}


def prepare(tensors: Tensors, settings: Settings) -> Run:
    in_place, copied = partial(_prepare_in_place, settings=settings), copy_reasons(tensors)
    written = ("out",) if tensors.k_new is None else ("out", "v", "k")
    return through_copies(in_place, tensors, copied, written) if copied else in_place(tensors)


def _prepare_in_place(tensors: Tensors, settings: Settings) -> Run:
    """The cache's length and strides come with each call. The grid changes only once in `LEAST_CHUNK` keys."""
    q, k, _, out, _, lengths, starts, table, sinks, k_scale, v_scale, q_lengths, k_new, v_new = tensors
    (batch, tokens, heads, dim), (_, page_size, kv_heads, _) = q.shape, k.shape
    window, rows = min(settings.window or MAX_KEYS, MAX_KEYS), tokens * heads // kv_heads
    width = "64" if dim == 64 else "any" if dim % WIDTH else "128"
    name = (
        f"decode_{TYPE_NAMES[q.dtype]}_{TYPE_NAMES[k.dtype]}_{width}_{'columns' if is_transposed(tensors) else 'rows'}"
    )
    function = kernel(ATTENTION, name, q.device, shared=_shared_bytes(ROWS, 2 * WIDTH), pdl=True)
    processors, device, is_ragged = multiprocessors(q.device), q.device.index, lengths is not None
    like, most_chunks = q.new_empty(0), -(-(window + tokens + STEP) // LEAST_CHUNK)
    given = picker([place for place, x in enumerate(tensors) if x is not None])
    params: dict[str, object] = {
        **{name: None if x is None else PER_CALL for name, x in tensors._asdict().items()},
        **dict.fromkeys(("partials", "counters", "page_count", "capacity", "pages_row"), PER_CALL),
        **dict.fromkeys(("k_strides", "v_strides", "v_channel"), PER_CALL),
        "q_strides": q.stride()[:3],
        "out_strides": out.stride()[:3],
        "k_new_strides": None if k_new is None else k_new.stride()[:3],
        "v_new_strides": None if v_new is None else v_new.stride()[:3],
        "length_type": scalars(lengths),
        "q_length_type": scalars(q_lengths),
        "start_type": scalars(starts),
        "page_type": scalars(table),
        "sink_type": scalars(sinks),
        "k_scale_type": scalars(_by_head(k_scale, kv_heads)),
        "v_scale_type": scalars(_by_head(v_scale, kv_heads)),
        "kv_heads": divisor(kv_heads),
        "group": divisor(heads // kv_heads),
        "page_size": None if table is None else divisor(page_size),
        "quads": divisor(dim // 4),
        "tokens": tokens,
        "window": window,
        "least_chunk": LEAST_CHUNK,
        "team_bits": ((dim - 1) // WIDTH).bit_length(),
        "scale": settings.scale * settings.k_scale,
        "softcap": settings.softcap,
        "k_factor": settings.k_scale,
        "v_factor": settings.v_scale,
    }

    @lru_cache(maxsize=16)
    def launch_for(chunks: int) -> tuple[Launch, int, Callable[[], Tensor] | None]:
        """The launch for up to so many `LEAST_CHUNK`s of keys, its units, and what makes its split-KV scratch."""
        keys = chunks * LEAST_CHUNK
        # A unit's keys depend on its rows, so deterministic results need the same rows at every batch size.
        block_rows = _block_rows(rows, keys, 0 if settings.is_deterministic else processors // (batch * kv_heads))
        row_tiles = -(-rows // block_rows)
        units = batch * kv_heads * row_tiles
        cuts = splits(units, keys, processors, is_ragged, settings.is_deterministic)
        if units > counters.MOST and not settings.is_deterministic:
            cuts = Splits(1, 1)
        grid = {"row_tiles": divisor(row_tiles), "splits": divisor(cuts.blocks), "chunk_count": divisor(cuts.chunks)}
        sized = function._replace(shared=_shared_bytes(block_rows, dim))
        launch = Launch(sized, units * cuts.blocks, **params, **grid, block_rows=block_rows)
        partials = Output(like, (units * cuts.blocks * block_rows * (dim + EXTRA),), torch.float32)
        return launch, units, partials.new if cuts.blocks > 1 else None

    def run(each: Tensors) -> None:
        k, v, table = each[1], each[2], each[7]
        pages, keys, _, _ = k.shape
        capacity, pages_row = (keys, 0) if table is None else (page_size * table.shape[1], table.stride(0))
        chunks = -(-capacity // LEAST_CHUNK)
        launch, units, new_partials = launch_for(min(most_chunks, chunks))
        scratch = arrivals = 0
        if new_partials:
            partials = new_partials()
            zeros = like.new_zeros(units, dtype=torch.int32) if units > counters.MOST else None
            scratch, arrivals = (
                partials.data_ptr(),
                counters.address(device, units) if zeros is None else zeros.data_ptr(),
            )
        pointers = map(Tensor.data_ptr, given(each))
        launch(*pointers, scratch, arrivals, pages, capacity, pages_row, *k.stride()[:3], *v.stride())

    return run


def _by_head(scale: Tensor | None, heads: int) -> Tensor | None:
    return None if scale is None else scale.flatten().expand(heads)


def _block_rows(rows: int, keys: int, processors: int) -> int:
    """A short call takes as long as one block, so its rows spread over the `processors` that a KV head can have."""
    spread = max(-(-rows // processors), LEAST_ROWS) if processors and keys <= LEAST_CHUNK else ROWS
    return min(rows, spread, ROWS)


def _shared_bytes(rows: int, dim: int) -> int:
    return 4 * WARPS * rows * ((dim if dim == 64 else WIDTH) + EXTRA) + (EXCHANGE_BYTES if dim > WIDTH else 0)


def parts_copy_reason(outs: Tensor) -> str | None:
    """Why the merging kernel cannot read these parts in place."""
    if len(outs) > 1 and outs.stride(0) % MERGE_CHANNELS:
        return f"the stride between its parts is not a multiple of {ALIGNMENT} bytes"
    return copy_reason(outs[0]) if len(outs) else None


def prepare_merge(tensors: Parts) -> Callable[[Parts], tuple[Tensor, Tensor]]:
    (outs, lses, sinks), is_copied = tensors, parts_copy_reason(tensors.outs)
    parts, batch, tokens, heads, dim = outs.shape
    out, lse = Output(outs, outs.shape[1:]), Output(outs, outs.shape[1:4], torch.float32)
    part_strides = (outs.new_empty(outs.shape) if is_copied else outs).stride()
    function = kernel(MERGE, f"merge_attention_{TYPE_NAMES[outs.dtype]}", outs.device)
    threads = batch * tokens * heads * dim // MERGE_CHANNELS
    launch = Launch(
        function,
        function.blocks(threads),
        **dict.fromkeys(("outs", "lses", "sinks", "out", "lse"), PER_CALL),
        out_part=part_strides[0],
        out_strides=part_strides[1:4],
        lse_part=lses.stride(0),
        lse_strides=lses.stride()[1:],
        threads=threads,
        sink_type=scalars(sinks),
        parts=parts,
        tokens=tokens,
        heads=heads,
        chunks=dim // MERGE_CHANNELS,
    )

    def run(each: Parts) -> tuple[Tensor, Tensor]:
        outs, results = copy(each.outs) if is_copied else each.outs, (out.new(), lse.new())
        launch(*addresses(outs, each.lses, each.sinks, *results))
        return results

    return run
