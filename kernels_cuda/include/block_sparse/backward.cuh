// What the two kernels of the block-sparse backward share: the row statistics, which the dq kernel hands to the dk/dv
// kernel, and the store of a gradient.
#pragma once
#include "block_sparse/schedule.cuh"

// Each query slot has the first two of these statistics, or all four if dv takes quantised weights.
enum Stat {
  kLse,         // the log-sum-exp, in base 2
  kMinusDelta,  // -rowsum(d_out * out)
  kRowSum,      // the softmax's denominator, relative to the forward's row_max
  kInverseSum,  // 1 / kRowSum
};

// Two slots interleave their `width` statistics, because a lane of the dk/dv kernel reads its columns in pairs.
__device__ inline float& stat(float* stats, int width, int slot, Stat which) {
  return stats[int64_t(slot / 2) * 2 * width + 2 * which + slot % 2];
}

// `stats` are those of a run of queries. Returns one for each of this lane's two columns in the `block`-th eight.
template <int kPairs, int kWidth>
__device__ inline float2 stat_pair(const float2 (&stats)[kPairs][kWidth], int block, Stat which) {
  return stats[4 * block + quad_lane()][which];
}

// One gradient, and that of its tile means. A mean's gradient is shared equally among its tile's tokens.
struct Gradient {
  Rows rows;
  Rows means;         // one row for each tile, or null
  const int* counts;  // the number of tokens in each tile

  // Stores scale * acc, plus the rows' share of `means`. The warp must have rows.
  template <class T, int N>
  __device__ void store(float (&acc)[N], float scale, const LaneRows& at) const {
#pragma unroll
    for (float& x : acc) x *= scale;
    if (means.data) {
      const float share = __fdividef(1, __ldg(counts + at.tile));
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(means.at<T>(at.batch, at.tile, at.head)) + quad_lane();
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float2 mean = unpack<T>(__ldg(pairs + i / 2 * 4));
        acc[2 * i] += share * mean.x;
        acc[2 * i + 1] += share * mean.y;
      }
    }
    store_fragment<T>(rows, at, acc);
  }
};
