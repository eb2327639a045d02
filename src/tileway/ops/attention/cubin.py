"""Sparse attention on precompiled kernels: regroup, summarise, choose, and then run the engine's forward."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from tileway.ops.attention import regroup_kernels
from tileway.ops.attention.interface import BLOCK, Choice, Operands, Result, Run, Sparsity, padded_sparse
from tileway.ops.attention.regroup_kernels import Slots, Summarized
from tileway.ops.block_sparse import choice_kernels, masks
from tileway.ops.block_sparse import interface as engine
from tileway.ops.block_sparse.interface import Forward, Mask, Regrouped, Settings, Summaries
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import Output, reader
from tileway.runtime.launch import addresses

CUBINS = (*regroup_kernels.CUBINS, *choice_kernels.CUBINS)

# The regrouped k and v may take this share of the output's memory, or so many bytes. Past both, the heads run in
# several parts. Each part costs about 0.15 ms on an H100, since the first steps of regrouping cannot fill the chip.
COPY_SHARE, COPY_BYTES = 0.8, 256 << 20
# Likewise for the block scores, which are otherwise taken in several chunks.
SCORE_SHARE, SCORE_BYTES = 0.5, 16 << 20


def prepare_sparse(steps: engine.Steps, tensors: Operands, sparsity: Sparsity) -> Run:
    return padded_sparse(partial(_prepare, steps))(tensors, sparsity)


def _prepare(steps: engine.Steps, tensors: Operands, sparsity: Sparsity) -> Run:
    (q, k, v), read = reader(tensors[:3])
    kv_heads, out = k.shape[2], Output(q, q.shape)
    copy_bytes = k.nbytes * (1 if sparsity.allows_int8 else 2)
    count = min(math.ceil(copy_bytes / max(COPY_SHARE * q.nbytes, COPY_BYTES)), kv_heads)
    ranges = list(pairwise(kv_heads * part // count for part in range(count + 1)))

    def part(x: Tensor, heads: tuple[int, int]) -> Tensor:
        """The heads that belong to a range of the KV heads."""
        sharing = x.shape[2] // kv_heads
        return x if count == 1 else x[:, :, heads[0] * sharing : heads[1] * sharing]

    def operands(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, heads: tuple[int, int]) -> Operands:
        return Operands(part(q, heads), part(k, heads), part(v, heads), key_mask)

    plans = [
        _prepare_part(steps, operands(q, k, v, tensors.key_mask, heads), part(out.meta, heads), sparsity)
        for heads in ranges
    ]

    def run(each: Operands) -> Result:
        # The output is allocated only once the first block scores have been freed.
        (q, k, v), result = read(each[:3]), cache(out.new)

        def output(heads: tuple[int, int]) -> Tensor:
            return part(result(), heads)

        choices = [
            plan(operands(q, k, v, each.key_mask, heads), partial(output, heads))
            for plan, heads in zip(plans, ranges, strict=True)
        ]
        if not sparsity.returns_choice:
            return result(), None
        return result(), Choice(*(torch.cat(of_parts, dim=1) for of_parts in zip(*choices, strict=True)))

    return run


def _prepare_part(
    steps: engine.Steps, x: Operands, out: Tensor, sparsity: Sparsity
) -> Callable[[Operands, Callable[[], Tensor]], tuple[Tensor, ...]]:
    """What it returns fills the output that its second argument gives, and gives the members of any `Choice`."""
    (q, k, v, _), groups = x, -(-sparsity.keys.ordinary_blocks // BLOCK)
    queries, keys, summaries = Slots(sparsity.queries), Slots(sparsity.keys, groups), groups * BLOCK
    regroup = regroup_kernels.prepare_grouping(x, queries, keys)

    # In 16 bits the engine streams copies of k and v, whose first rows are the summaries. In 8 it packs them itself.
    (batch, _, kv_heads, dim), is_copied = k.shape, not sparsity.allows_int8
    rows = Output(k, (batch, kv_heads, keys.blocks * BLOCK, dim) if is_copied else (batch, summaries, kv_heads, dim))

    def new_rows() -> Tensor:
        return rows.new().transpose(1, 2) if is_copied else rows.new()

    k_rows, q_means = new_rows(), Output(q, (batch, queries.layout.ordinary_blocks, q.shape[2], dim))
    of_keys = Summarized(k_rows[:, :summaries], k_rows if is_copied else None)
    summarize = regroup_kernels.prepare_summaries(x, queries, keys, of_keys, of_keys, Summarized(q_means.meta))
    new_radii = Output(k, (batch, kv_heads, summaries), torch.float32).new
    new_log_sizes, new_copied = (Output(k, (batch, keys.length), kind).new for kind in (torch.float32, torch.int32))

    bits = Output(q, (batch, q.shape[2], queries.blocks, masks.words(keys.blocks)), torch.int32)
    choose = _prepare_choice(q_means.new(), of_keys.means, bits, queries, keys, sparsity)
    tilings = [Tiling.blocks(slots.blocks * BLOCK, BLOCK) for slots in (queries, keys)]
    settings = Settings(tilings[0], tilings[1], sparsity.scale, allows_int8=sparsity.allows_int8)
    attend = steps.prepare_forward(
        Forward(q, k_rows if is_copied else k, k_rows if is_copied else v, Mask(bits.meta), out=out),
        settings._replace(summaries=Summaries(groups, keys.first_ordinary)),
    )

    def run(each: Operands, output: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        (q, k, v, _), (q_table, k_table) = each, regroup(each)
        k_rows, v_rows, q_mean = new_rows(), new_rows(), q_means.new()
        radii, log_sizes, copied = new_radii(), new_log_sizes(), new_copied()
        k_copy, v_copy = (k_rows, v_rows) if is_copied else (None, None)
        tensors = k, k_rows, k_copy, k_table, v, v_rows, v_copy, k_table, q, q_mean, None, q_table
        summarize(*addresses(*tensors, radii, log_sizes, copied))

        chosen = choose(q_mean, k_rows, log_sizes, radii)
        mask = Mask(chosen, regrouped=Regrouped(q_table, copied if is_copied else k_table, log_sizes, (k_rows, v_rows)))
        attend(Forward(q, k_rows if is_copied else k, v_rows if is_copied else v, mask, out=output()))
        if not sparsity.returns_choice:
            return ()
        slots = q_table[..., : queries.blocks * BLOCK], k_table[..., summaries : keys.blocks * BLOCK]
        return *slots, masks.unpack(chosen, keys.blocks)[..., groups:]

    return run


def _prepare_choice(
    q_mean: Tensor, k_mean: Tensor, bits: Output, queries: Slots, keys: Slots, sparsity: Sparsity
) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """From both means and the keys' log sizes and radii to the bit rows, which start with the summaries' bits."""
    (batch, rows, heads, dim), columns = q_mean.shape, keys.layout.ordinary_blocks
    bonus = choice_kernels.Bonus(sparsity.reach, keys.length, k_mean.shape[1])
    chunks = []
    if sparsity.taken < columns:
        room = max(int(SCORE_SHARE * 2 * queries.layout.tokens * dim), SCORE_BYTES // (batch * heads))  # for each head
        step = max(room // (4 * columns), BLOCK)
        for start in range(0, rows, step):
            means, into = q_mean[:, start : start + step], bits.meta[:, :, queries.first_ordinary + start :]
            top = keys.first_ordinary, sparsity.taken, sparsity.scale
            choose = choice_kernels.prepare(means, k_mean[:, :columns], into, *top, bonus)
            q_offset, offset = start * means.stride(1) * means.itemsize, int(into.storage_offset()) * into.itemsize
            chunks.append((choose, q_offset, offset))

    def run(q_mean: Tensor, k_mean: Tensor, log_sizes: Tensor, radii: Tensor) -> Tensor:
        chosen = bits.new().fill_(-1)
        for choose, q_offset, offset in chunks:
            choose(
                q_mean.data_ptr() + q_offset,
                k_mean.data_ptr(),
                chosen.data_ptr() + offset,
                *addresses(log_sizes, radii),
            )
        return chosen

    return run
