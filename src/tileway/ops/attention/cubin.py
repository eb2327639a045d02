"""Sparse attention on precompiled kernels: regroup, summarise, choose, and then run the engine's forward."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tileway.ops.attention import regroup_kernels
from tileway.ops.attention.interface import BLOCK, Choice, Operands, Run, Sparsity
from tileway.ops.attention.regroup_kernels import Slots, Summarized
from tileway.ops.block_sparse import choice_kernels, masks, padding
from tileway.ops.block_sparse import interface as engine
from tileway.ops.block_sparse.interface import Forward, Mask, Regrouped, Settings, Summaries
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import Output, reader
from tileway.runtime.launch import addresses

CUBINS = (*regroup_kernels.CUBINS, *choice_kernels.CUBINS)

_LEAST_SCORE_BYTES = 16 << 20  # The block scores are taken in chunks of half the output's size, but of no less.


def prepare_sparse(steps: engine.Steps, tensors: Operands, sparsity: Sparsity) -> Run:
    def inputs(pad: padding.Resize, x: Operands) -> Operands:
        return Operands(pad(x.q), pad(x.k), pad(x.v), x.key_mask)

    prepare = padding.padded(partial(_prepare, steps), inputs, lambda crop, result: (crop(result[0]), result[1]))
    return prepare(tensors, sparsity)


def _prepare(steps: engine.Steps, tensors: Operands, sparsity: Sparsity) -> Run:
    (q, k, v), read = reader(tensors[:3])
    x, groups = Operands(q, k, v, tensors.key_mask), -(-sparsity.keys.ordinary_blocks // BLOCK)
    queries, keys = Slots(sparsity.queries), Slots(sparsity.keys, groups)
    group = regroup_kernels.prepare_grouping(x, queries, keys)

    # In 16 bits the engine streams copies of k and v, whose first rows are the summaries. In 8 it packs them itself.
    (batch, _, kv_heads, dim), is_copied = k.shape, not sparsity.allows_int8
    copy = Output(
        k, (batch, kv_heads, keys.blocks * BLOCK, dim) if is_copied else (batch, groups * BLOCK, kv_heads, dim)
    )

    def new_rows() -> Tensor:
        return copy.new().transpose(1, 2) if is_copied else copy.new()

    k_rows = new_rows()
    of_keys = Summarized(k_rows[:, : groups * BLOCK], k_rows if is_copied else None)
    q_means = Output(q, (batch, queries.layout.ordinary_blocks, q.shape[2], dim))
    summarize = regroup_kernels.prepare_summaries(x, queries, keys, of_keys, of_keys, Summarized(q_means.meta))
    new_log_sizes, new_copied = (Output(k, (batch, keys.count), kind).new for kind in (torch.float32, torch.int32))

    bits = Output(q, (batch, q.shape[2], queries.blocks, masks.words(keys.blocks)), torch.int32)
    choose = _prepare_choice(q_means.new(), of_keys.means, bits, queries, keys, sparsity)
    tilings = (Tiling.blocks(slots.blocks * BLOCK, BLOCK) for slots in (queries, keys))
    summaries = Summaries(groups, keys.first_ordinary)
    settings = Settings(*tilings, sparsity.scale, allows_int8=sparsity.allows_int8, summaries=summaries)
    attend = steps.prepare_forward(Forward(q, *((k_rows, k_rows) if is_copied else (k, v)), Mask(bits.meta)), settings)

    def run(each: Operands) -> tuple[Tensor, Choice | None]:
        q, k, v = read(each[:3])
        q_table, k_table = group(Operands(q, k, v, each.key_mask))
        k_rows, v_rows, q_mean, log_sizes, copied = new_rows(), new_rows(), q_means.new(), new_log_sizes(), new_copied()
        k_copy, v_copy = (k_rows, v_rows) if is_copied else (None, None)
        tensors = k, k_rows, k_copy, k_table, v, v_rows, v_copy, k_table, q, q_mean, None, q_table
        summarize(*addresses(*tensors, log_sizes, copied))
        chosen = choose(q_mean, k_rows, log_sizes)
        regrouped = Regrouped(q_table, copied if is_copied else k_table, log_sizes, (k_rows, v_rows))
        out = attend(Forward(q, *((k_rows, v_rows) if is_copied else (k, v)), Mask(chosen, regrouped=regrouped))).out
        if not sparsity.returns_choice:
            return out, None
        mask = masks.unpack(chosen, keys.blocks)[..., groups:]
        return out, Choice(
            q_table[..., : queries.blocks * BLOCK], k_table[..., groups * BLOCK : keys.blocks * BLOCK], mask
        )

    return run


def _prepare_choice(
    q_mean: Tensor, k_mean: Tensor, bits: Output, queries: Slots, keys: Slots, sparsity: Sparsity
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """From both means and the keys' `log_sizes` to the bit rows, whose first bits are those of the summaries."""
    (batch, rows, heads, dim), columns = q_mean.shape, keys.layout.ordinary_blocks
    chunks = []
    if sparsity.taken < columns:
        step = max(
            queries.layout.tokens * dim // (4 * columns), _LEAST_SCORE_BYTES // (4 * batch * heads * columns), 64
        )
        top = keys.first_ordinary, sparsity.taken, sparsity.scale, keys.count
        for start in range(0, rows, step):
            means, into = q_mean[:, start : start + step], bits.meta[:, :, queries.first_ordinary + start :]
            choose = choice_kernels.prepare(means, k_mean[:, :columns], into, *top)
            chunks.append((choose, *(x.storage_offset() * x.element_size() for x in (means, into))))

    def run(q_mean: Tensor, k_mean: Tensor, log_sizes: Tensor) -> Tensor:
        chosen = bits.new().fill_(-1)
        for choose, q_offset, offset in chunks:
            choose(q_mean.data_ptr() + q_offset, k_mean.data_ptr(), log_sizes.data_ptr(), chosen.data_ptr() + offset)
        return chosen

    return run
