"""The ways in which FastVideo's flags round a tile of weights. A run-time choice spares compilations."""

import triton
import triton.language as tl

from tileway.kernels_triton.qat.nvfp4 import GROUP
from tileway.kernels_triton.qat.nvfp4_quantize import quantized

UNROUNDED, PLAIN, BY_ROW, BY_TILE = (tl.constexpr(index) for index in range(4))
LARGEST = tl.constexpr(6.0 * 448.0)


@triton.jit
def rounded(weights, rounding):
    """`weights` is queries by keys, with zeros for those that are hidden or padding."""
    of_rows = tl.max(weights, 1)
    peaks = tl.maximum(tl.where(rounding == BY_ROW, of_rows, tl.max(of_rows, 0)), 1e-8)
    gains = tl.where(rounding == PLAIN, 1.0, tl.div_rn(LARGEST, peaks))[:, None]
    groups = tl.reshape(weights * gains, (weights.shape[0] * weights.shape[1] // GROUP, GROUP))
    return tl.where(rounding == UNROUNDED, weights, tl.reshape(quantized(groups), weights.shape) * (1 / gains))
