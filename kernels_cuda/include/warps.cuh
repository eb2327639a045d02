// For kernels whose warps work alone, so that the grid is just a row of warps.
#pragma once
#include <cstdint>

constexpr int kLanes = 32;

__device__ inline int lane_index() { return threadIdx.x % kLanes; }
__device__ inline int64_t warp_in_grid() { return int64_t{blockIdx.x} * (blockDim.x / kLanes) + threadIdx.x / kLanes; }

__device__ inline int ceil_div(int length, int step) { return (length + step - 1) / step; }

// Takes the innermost coordinate, whose axis has `length`, off a flat index.
__device__ inline int peel(int64_t& index, int length) {
  const int64_t outer = index / length;
  const int inner = index - outer * length;
  index = outer;
  return inner;
}
