"""A softmax that is taken in parts: steps of keys within a program, and results over disjoint keys between them.

A NaN score or `lse` need not reach the maximum: it always reaches `mass`, and from there the whole row.
"""

import triton
import triton.language as tl


@triton.jit
def finite(top):
    """What to subtract from scores, also from those of a row that has seen no key."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The weighted sum, the largest score and the sum of the weights."""
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    return total, tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def advance(total, top, mass, scores):
    """The state after `scores`, and their weights, whose products the caller adds to `total`."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp(scores - finite(new_top)[:, None])
    decay = tl.exp(top - finite(new_top))
    return total * decay[:, None], new_top, mass * decay + tl.sum(weights, 1), weights


@triton.jit
def normalised(total, top, mass):
    """The result and its `lse`."""
    mass = tl.where(mass == 0, 1.0, mass)  # no keys: zeros, and `top` is -inf
    return total * (1 / mass)[:, None], top + tl.log(mass)


@triton.jit
def sink_share(lse, sinks):
    """What a sink leaves of each row."""
    return 1 / (1 + tl.exp(sinks - finite(lse)))


@triton.jit
def merged(outs, out_step, lses, lse_step, parts, is_cell, is_row, TOGETHER: tl.constexpr):
    """Joins `parts` results in order. `outs` and `lses` point at the first; `TOGETHER` of them are fetched at once."""
    total, top, mass = empty_softmax(outs.shape[0], outs.shape[1])
    for first in tl.range(0, parts, TOGETHER, num_stages=1):
        for offset in tl.static_range(TOGETHER):
            part = tl.cast(first + offset, tl.int64)
            # Past L1, since other programs of this launch may have written them.
            lse = tl.load(lses + part * lse_step, is_row & (part < parts), float("-inf"), cache_modifier=".cg")
            out = tl.load(outs + part * out_step, is_cell & (part < parts), 0.0, cache_modifier=".cg")
            total, top, mass, weight = advance(total, top, mass, lse.to(tl.float32)[:, None])
            total += weight * tl.where(lse[:, None] == float("-inf"), 0.0, out.to(tl.float32))
    return normalised(total, top, mass)
