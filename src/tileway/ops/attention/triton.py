"""The `triton` route of sparse attention: the grouping and the ranking in PyTorch, and the softmax in one kernel."""

from __future__ import annotations

import torch

from tileway.kernels_triton.attention.summarised_forward import SCHEDULE, summarised_forward
from tileway.kernels_triton.common.launch import launch, strided
from tileway.ops.attention import grouping, ranking
from tileway.ops.attention.interface import Choice, Operands, Result, Sparsity, padded_sparse
from tileway.ops.library import without_autocast
from tileway.ops.operands import readable
from tileway.ops.plans import as_is


@without_autocast
def sparse(x: Operands, sparsity: Sparsity) -> Result:
    queries, keys = grouping.regroup(x, sparsity)
    summaries, (batch, _, heads, dim) = ranking.summaries(x, keys), x.q.shape
    out, masks = x.q.new_empty(x.q.shape), []
    means = (each.to(out.dtype).transpose(1, 2) for each in (summaries.k, summaries.v))
    tensors = *(strided(readable(each)) for each in (x.q, x.k, x.v, out, *means)), summaries.log_size, queries, keys
    counts = heads, x.k.shape[2], sparsity.queries.blocks, sparsity.keys.blocks
    options = {"DIM": dim, "num_warps": SCHEDULE.warps, "num_stages": SCHEDULE.stages}
    for chosen in ranking.rankings(x, queries, keys, summaries, sparsity):
        rows = chosen.order.shape[2]
        arguments = *tensors, chosen.order, sparsity.scale, chosen.first, rows, chosen.exact, *counts
        launch(summarised_forward, out.device, batch * heads * rows, *arguments, **options)
        if sparsity.returns_choice:
            masks.append(chosen.mask())
    return out, Choice(queries, keys, torch.cat(masks, dim=2)) if sparsity.returns_choice else None


prepare_sparse = padded_sparse(as_is(sparse))
