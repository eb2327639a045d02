"""The online softmax, over steps of keys within a program and over the results of split-KV programs.

Its state is `acc`, the weighted sum of the values; `row_max`, the largest score; and `row_sum`, the sum of the weights.
A NaN score or `lse` need not reach `row_max`: it always reaches `row_sum`, and from there the whole row.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _safe_max(row_max):
    """A row that has seen no key subtracts 0 from its scores, since `-inf - -inf` is NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def init_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Returns `acc`, `row_max` and `row_sum` before any key."""
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    return acc, tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def positive_scale(scale):
    """A kernel that scales its scores after their maximum needs a positive factor. Its queries take the sign."""
    return tl.maximum(tl.abs(scale), 1e-30)


@triton.jit
def exp_below_max(scores, row_max, scale):
    """Returns `exp(scale · (scores − row_max))`, which is exactly 1 at the maximum however large that is.

    One fused multiply-add with a scaled maximum would be an instruction shorter, but would leave the rounding error of
    that maximum in the exponent: hundreds, at a score of 10¹⁰.
    """
    return tl.exp2((scores - row_max) * (scale * LOG2_E))


@triton.jit
def log_sum_exp(row_max, row_sum, scale):
    """Returns the `lse` of a softmax whose `row_max` is not yet scaled."""
    return tl.fma(row_max, scale, tl.log2(row_sum) * (1 / LOG2_E))


@triton.jit
def recompute_weights(scores, lse, scale):
    """Returns `exp(scale · scores − lse)`, which is exactly 1 for the key that has all of a row's weight.

    The product must be rounded as `log_sum_exp` rounds it. Written as an `fma`, it cannot fuse with the subtraction.
    """
    return tl.exp2((tl.fma(scores, scale, 0.0) - lse) * LOG2_E)


@triton.jit
def online_softmax(acc, row_max, row_sum, scores):
    """Returns the state after `scores`, and their weights. The caller adds the weighted values to `acc`.

    The scores come scaled and then masked. The mask keeps the scaling from fusing with the subtraction here, so the
    largest weight is exactly 1.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp(scores - _safe_max(new_max)[:, None])
    rescale = tl.exp(row_max - _safe_max(new_max))
    return acc * rescale[:, None], new_max, row_sum * rescale + tl.sum(weights, 1), weights


@triton.jit
def finish_softmax(acc, row_max, row_sum):
    """Returns the output and its `lse`. A row with no keys gets zeros and -inf."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc * (1 / row_sum)[:, None], row_max + tl.log(row_sum)


@triton.jit
def sink_factor(lse, sinks):
    """Returns the share of each row's weight that its sink leaves to the keys."""
    return 1 / (1 + tl.exp(sinks - _safe_max(lse)))


@triton.jit
def merge_parts(outs, out_stride, lses, lse_stride, parts, out_mask, lse_mask, UNROLL: tl.constexpr):
    """Merges `parts` results over disjoint keys, in order. `outs` and `lses` point at the first of them."""
    acc, row_max, row_sum = init_softmax(outs.shape[0], outs.shape[1])
    for first in tl.range(0, parts, UNROLL, num_stages=1):
        for offset in tl.static_range(UNROLL):
            # Load one part. The loads bypass L1, since other programs of this launch may have written it.
            part = tl.cast(first + offset, tl.int64)
            lse = tl.load(lses + part * lse_stride, lse_mask & (part < parts), float("-inf"), cache_modifier=".cg")
            out = tl.load(outs + part * out_stride, out_mask & (part < parts), 0.0, cache_modifier=".cg")

            # The part acts as one key whose score is its lse. The output of a part with no keys may hold anything.
            acc, row_max, row_sum, weight = online_softmax(acc, row_max, row_sum, lse.to(tl.float32)[:, None])
            acc += weight * tl.where(lse[:, None] == float("-inf"), 0.0, out.to(tl.float32))
    return finish_softmax(acc, row_max, row_sum)
