// The parts of the block-sparse dk/dv kernels that are the same on every chip: their parameters, their reads of the
// queries' statistics, and their epilogue. Scores are transposed here: a lane's rows are keys, its columns queries.
#pragma once
#include "block_sparse/backward.cuh"

struct Params {
  Rows k, v;
  Gradient dk, dv;
  const int* sizes;  // the key tiles' sizes, or null; with them, a tile is a run of `volume` tokens, a power of two
  int volume;
  float scale;
};

// Returns `at` without the keys that lie past their tile's size, whose memory may hold NaN.
__device__ inline RowPair valid_keys(const Params& p, const LaneRows& at) {
  RowPair rows = at;
  if (p.sizes && at.tile >= 0) {
#pragma unroll
    for (int& token : rows.tokens) token = (token & (p.volume - 1)) < uint32_t(__ldg(p.sizes + at.tile)) ? token : -1;
  }
  return rows;
}

// Loads the lse of this lane's columns. Accumulator element i belongs to entry i / 4 * 2 + i % 2.
template <int N, int kWidth>
__device__ inline void load_lse(float (&lse)[N / 2], const float2 (&stats)[N][kWidth]) {
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const float2 pair = stat_pair(stats, i, kLse);
    lse[2 * i] = pair.x;
    lse[2 * i + 1] = pair.y;
  }
}

// Starts an accumulator at each column's -delta, so that the matmul which adds to it also does the subtraction.
template <int N, int kWidth>
__device__ inline void load_minus_delta(float (&acc)[N], const float2 (&stats)[N][kWidth]) {
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const float2 pair = stat_pair(stats, i, kMinusDelta);
    acc[4 * i] = acc[4 * i + 2] = pair.x;
    acc[4 * i + 1] = acc[4 * i + 3] = pair.y;
  }
}

// Stores dk and dv. The attention gives a gradient only to the `valid` keys of `at`. The warp must have rows.
template <class T, int N>
__device__ inline void dkdv_epilogue(float (&dk)[N], float (&dv)[N], const Params& p, const LaneRows& at,
                                     const RowPair& valid) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (valid.tokens[i / 2 % 2] < 0) dk[i] = dv[i] = 0;
  p.dk.store<T>(dk, p.scale, at);
  p.dv.store<T>(dv, 1, at);
}
