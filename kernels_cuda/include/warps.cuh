// Where a thread is in its warp, named barriers and reductions. A quad is the four lanes that share an mma row.
#pragma once
#include <cstdint>

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % kLanes; }
__device__ inline int quad_lane() { return threadIdx.x % 4; }

// Numbers the warps of the whole grid, for kernels whose warps work alone.
__device__ inline int64_t warp_in_grid() { return int64_t{blockIdx.x} * (blockDim.x / kLanes) + threadIdx.x / kLanes; }

// Tells the compiler that every lane has the same `x`. Loops and addresses that follow from it use uniform registers.
__device__ inline int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
__device__ inline int warp_index() { return uniform(threadIdx.x / kLanes); }

// A named barrier joins some of a block's warps. Barrier 0 belongs to __syncthreads.
__device__ inline void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ inline void bar_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Returns a word in which so many of the lowest bits are set. `count` may be negative, or above 32.
__device__ inline uint32_t bits_below(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

// Counts the lanes below this one whose bit is set in `ballot`.
__device__ inline int count_lower_lanes(uint32_t ballot) { return __popc(ballot & ((1u << lane_index()) - 1)); }

// Returns the sum of `x` over this lane and those below it.
template <class Integer>
__device__ inline Integer warp_prefix_sum(Integer x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Integer lower = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_index() >= distance) x += lower;
  }
  return x;
}

__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

template <class Integer>
__device__ inline Integer quad_or(Integer x) {
  x |= __shfl_xor_sync(kAllLanes, x, 1);
  return x | __shfl_xor_sync(kAllLanes, x, 2);
}

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}
