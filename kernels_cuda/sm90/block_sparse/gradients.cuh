// What the two kernels of the block-sparse backward share.
#pragma once
#include "schedule.cuh"

// What the dq kernel leaves for each query slot: its base-2 lse, minus its delta = rowsum(d_out · out), and for
// quantised weights also its softmax denominator and the inverse of that. Two slots interleave, as a lane of the
// dk/dv kernel reads its columns in pairs.
enum Stat { kLse, kMinusDelta, kDenominator, kInverse };

__device__ inline float& stat(float* stats, int width, int slot, Stat which) {
  return stats[int64_t(slot / 2) * 2 * width + 2 * which + slot % 2];
}

// Of this lane's columns in the `block`-th eight of a step.
template <int N>
__device__ inline float2 stat_pair(const float2 (&stats)[32][N], int block, Stat which) {
  return stats[4 * block + quad_lane()][which];
}

template <int N>
__device__ inline void load_lse(float (&lse)[16], const float2 (&stats)[32][N]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 pair = stat_pair(stats, i, kLse);
    lse[2 * i] = pair.x, lse[2 * i + 1] = pair.y;
  }
}

// Starts an accumulator at each column's -delta.
template <int N>
__device__ inline void load_delta(float (&start)[32], const float2 (&stats)[32][N]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 pair = stat_pair(stats, i, kMinusDelta);
    start[4 * i] = start[4 * i + 2] = pair.x, start[4 * i + 1] = start[4 * i + 3] = pair.y;
  }
  wgmma::pin(start);
}

// One gradient, and that of its tile means (or null), which the tile's `counts` tokens share.
struct Gradient {
  Rows rows, means;
  const int* counts;

  template <class T, int N>
  __device__ void store(float (&values)[N], float scale, const Place& at) const {
#pragma unroll
    for (float& x : values) x *= scale;
    if (means.data) {
      const float share = __fdividef(1, __ldg(counts + at.tile));
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(means.at<T>(at.batch, at.tile, at.head)) + quad_lane();
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float2 mean = unpack<T>(__ldg(pairs + i / 2 * 4));
        values[2 * i] += share * mean.x, values[2 * i + 1] += share * mean.y;
      }
    }
    store_fragment<T>(rows, at, values);
  }
};
