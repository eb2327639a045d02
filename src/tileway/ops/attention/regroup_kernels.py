"""Launchers of the kernels in kernels_cuda/portable/regroup/, which regroup tokens and summarise their blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.attention.interface import BLOCK, Layout, Operands
from tileway.ops.operands import Output
from tileway.runtime.kernel import LANES, TYPE_NAMES, Kernel, kernel
from tileway.runtime.launch import PER_CALL, Launch, addresses, rows

CUBINS = tuple(f"portable/regroup/{name}" for name in ("basis", "project", "split", "summarize"))

_FEATURES = 16
_BASIS_SHARED = 90 * 1024
_HISTOGRAM_BYTES = 512  # of a warp of split.cu
_WARP_TOKENS = 256  # A warp of split.cu takes at least so many, since it also finds the run's axis for itself.


class Slots(NamedTuple):
    """A head's table of slots: first `summary_groups` blocks for the summaries, and then the blocks of `layout`."""

    layout: Layout
    summary_groups: int = 0

    @property
    def first_ordinary(self) -> int:
        """The first ordinary block."""
        return self.summary_groups + self.layout.exact_blocks

    @property
    def blocks(self) -> int:
        return self.summary_groups + self.layout.blocks

    @property
    def length(self) -> int:
        """The engine's groups come in pairs."""
        return (self.blocks + self.blocks % 2) * BLOCK

    @property
    def fields(self) -> tuple[int, int, int]:
        """Its `Slots` in side.cuh."""
        return self.summary_groups * BLOCK, self.first_ordinary * BLOCK, self.length


class Summarized(NamedTuple):
    """Where the results of one tensor go. These give only the strides."""

    means: Tensor
    copy: Tensor | None = None


def prepare_grouping(x: Operands, queries: Slots, keys: Slots) -> Callable[[Operands], tuple[Tensor, Tensor]]:
    """Gives the tables of the queries and of the keys, each int32 `[B, heads, slots]`."""
    (batch, _, kv_heads, dim), longest = x.k.shape, max(queries.layout.ordinary_blocks, keys.layout.ordinary_blocks)
    levels = max(longest - 1, 0).bit_length()
    sides = {"queries": (x.q, queries, None), "keys": (x.k, keys, x.key_mask)}
    fields = {name: _side(*side) for name, side in sides.items()}
    warps = {name: batch * y.shape[2] * slots.length // (2 * BLOCK) for name, (y, slots, _) in sides.items()}

    find_basis = Launch(_kernel("basis", x.k, _BASIS_SHARED), batch * kv_heads, **fields, bases=PER_CALL)
    function = _kernel("project", x.k)
    projected = {
        name: {
            "side": fields[name],
            "slots": slots.fields,
            "tables": PER_CALL,
            "features": PER_CALL,
            "warps": warps[name],
        }
        for name, (_, slots, _) in sides.items()
    }
    project = Launch(function, function.blocks(sum(warps.values()) * LANES), **projected, bases=PER_CALL)
    trees = {name: _tree(y, slots) for name, (y, slots, _) in sides.items()}
    splits = [_split(trees, batch * (x.q.shape[2] + kv_heads), longest, level, x.k.device) for level in range(levels)]

    new_bases = Output(x.k, (batch, kv_heads, 2, _FEATURES * (dim + 2))).new
    new_tables = [Output(y, (batch, y.shape[2], slots.length), torch.int32).new for y, slots, _ in sides.values()]
    new_features = [Output(y, (*y.shape[:3], _FEATURES), torch.uint8).new for y in (x.q, x.k)]

    def run(each: Operands) -> tuple[Tensor, Tensor]:
        q, k, key_mask = addresses(each.q, each.k, each.key_mask)
        scratch = new_bases() if levels else None, *(new() for new in new_features)
        tables = [[new() for new in new_tables] for _ in range(2)]
        (q_from, k_from), (q_to, k_to) = (addresses(*pair) for pair in tables)
        bases, q_features, k_features = addresses(*scratch)
        if levels:
            find_basis(q, 0, k, key_mask, bases)
        project(q, 0, q_from, q_to, q_features, k, key_mask, k_from, k_to, k_features, bases)
        for split in splits:
            split(q_features, q_from, q_to, k_features, k_from, k_to)
            q_from, q_to, k_from, k_to = q_to, q_from, k_to, k_from
        q_table, k_table = tables[levels % 2]
        return q_table, k_table

    return run


def prepare_summaries(x: Operands, queries: Slots, keys: Slots, *into: Summarized) -> Launch:
    """For k, v and q in turn, the launch takes the tensor, its means, its copy and its table.

    After these it takes `radii`, `log_sizes` and `copied`.
    """
    tensors, warps = [], 0
    for y, slots, (means, copy) in zip((x.k, x.v, x.q), (keys, keys, queries), into, strict=True):
        heads, blocks, summaries = y.shape[2], slots.layout.ordinary_blocks, means.shape[1]
        own = len(y) * heads * (slots.layout.exact_blocks + summaries)
        tensors.append((rows(y), rows(means), rows(copy), PER_CALL, slots.fields, heads, blocks, summaries, own))
        warps += own
    function = _kernel("summarize", x.k)
    of_keys = dict.fromkeys(("radii", "log_sizes", "copied"), PER_CALL)
    return Launch(function, function.blocks(warps * LANES), tensors=tensors, **of_keys)


def _kernel(name: str, x: Tensor, shared: int = 0) -> Kernel:
    entry = f"regroup_{name}_{TYPE_NAMES[x.dtype]}_{x.shape[3]}"
    return kernel(f"portable/regroup/{name}", entry, x.device, shared=shared, pdl=True)


def _side(x: Tensor, slots: Slots, key_mask: Tensor | None) -> dict[str, object]:
    """The `Side` of side.cuh, which takes the addresses of the tensor and of the key mask."""
    mask_batch, mask_token = (0, 0) if key_mask is None else key_mask.stride()
    return {
        "x": rows(x),
        "key_mask": PER_CALL,
        "mask_batch": 0 if key_mask is None or len(key_mask) == 1 else mask_batch,
        "mask_token": mask_token,
        "heads": x.shape[2],
        **slots.layout._asdict(),
    }


def _tree(x: Tensor, slots: Slots) -> dict[str, object]:
    tables = dict.fromkeys(("features", "from", "to"), PER_CALL)
    sizes = {"heads": len(x) * x.shape[2], "tokens": x.shape[1], "blocks": slots.layout.ordinary_blocks}
    return {**tables, "slots": slots.fields, **sizes}


def _split(trees: dict[str, dict[str, object]], heads: int, blocks: int, level: int, device: torch.device) -> Launch:
    function = kernel("portable/regroup/split", "regroup_split", device, shared=16 * 1024, pdl=True)
    warps = min(max((blocks * BLOCK >> level) // _WARP_TOKENS, 1), function.threads // LANES)
    function = function._replace(threads=warps * LANES, shared=warps * _HISTOGRAM_BYTES)
    return Launch(function, heads << level, **trees, level=level)
