// What the two kernels of the block-sparse backward share.
#pragma once
#include "sparse_schedule.cuh"

// Each query's base-2 lse and its delta = rowsum(d_out · out), in slot order. Two slots share 16 bytes, as
// (lse, lse, -delta, -delta): that is how a lane of the dk/dv kernel reads its pairs of columns.
__device__ inline void store_stats(float2* stats, int slot, float lse, float delta) {
  float* to = &stats[slot & ~1].x + slot % 2;
  to[0] = lse, to[2] = -delta;
}

// The lse of this lane's columns.
__device__ inline void load_lse(float (&lse)[16], const float2* stats) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 pair = stats[8 * i + 2 * quad_lane()];
    lse[2 * i] = pair.x, lse[2 * i + 1] = pair.y;
  }
}

// Starts an accumulator at each column's -delta.
__device__ inline void load_delta(float (&start)[32], const float2* stats) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 pair = stats[8 * i + 2 * quad_lane() + 1];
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
