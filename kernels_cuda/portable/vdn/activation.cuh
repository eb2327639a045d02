// The arithmetic that the VDN kernels share, on a thread's eight channels of a row.
#pragma once
#include "numbers.cuh"
#include "warps.cuh"

// Sums over a row that lies across `lanes` lanes, two or more. The whole warp must call it.
__device__ inline float sum_of_squares(const float (&x)[8], int lanes) {
  float sum = 0;
#pragma unroll
  for (const float value : x) sum = fmaf(value, value, sum);
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, sum, step);
    if (step == 1 || step < lanes) sum += other;
  }
  return sum;
}

// Returns x / (1 + exp(-x)). Both terms are quartered, so that the reciprocal underflows only where exp(-x) leaves
// fp32's range.
__device__ inline float silu(float x) {
  const float inverse = rcp_approx(0.25f + exp2_approx(fmaf(x, -kLog2e, -2.f)));
  return 0.25f * x * inverse;
}

// Applies silu. With `l2norm`, it then scales the row to unit length.
__device__ inline void activate(float (&x)[8], bool l2norm, int lanes) {
#pragma unroll
  for (float& value : x) value = silu(value);
  if (!l2norm) return;
  const float squares = sum_of_squares(x, lanes);
  const float scale = rsqrtf(squares < 1e-12f ? 1e-12f : squares);  // fmaxf would hide a NaN
#pragma unroll
  for (float& value : x) value *= scale;
}
