// How the kernels that sum over a tile, or spread over it, share their work.
//
// A column is eight values of one head, down all of one tile's tokens. A warp owns eight neighbouring columns, so that
// it touches whole 128-byte lines, and four lanes take turns at the tokens of each.
#pragma once
#include "indices.cuh"
#include "numbers.cuh"
#include "rows.cuh"
#include "warps.cuh"

constexpr int kThreads = 128, kWarpColumns = 8, kTurns = kLanes / kWarpColumns;

// Mirrors `_Tiles` in means.py.
struct Tiles {
  const int* tokens;  // [tiles, volume]
  const int* counts;  // [tiles]: the tokens that each tile holds
  const int* sizes;   // [tiles]: how many of them take part; unchecked
  int64_t columns;
  int tiles, volume, heads, dim;
};

struct Column {
  int64_t index;  // in a contiguous [samples, tiles, heads, dim / 8]
  int sample, tile, head, offset, turn;
  const int* tokens;

  __device__ explicit Column(const Tiles& t) {
    int64_t rest = index = warp_in_grid() * kWarpColumns + lane_index() % kWarpColumns;
    offset = 8 * peel(rest, t.dim / 8);
    head = peel(rest, t.heads);
    tile = peel(rest, t.tiles);
    sample = rest;
    turn = lane_index() / kWarpColumns;
    tokens = t.tokens + int64_t{tile} * t.volume;
  }

  template <class T>
  __device__ uint4* in(const Rows& x, int token) const {
    return reinterpret_cast<uint4*>(x.at<T>(sample, token, head) + offset);
  }

  // Calls `use(rank, token, load(token))` for this lane's share of the first `rows` tokens, `kDepth` loads at a time.
  template <int kDepth, class Load, class Use>
  __device__ void walk(int rows, Load load, Use use) const {
    for (int first = turn; first < rows; first += kDepth * kTurns) {
      int token[kDepth];
      decltype(load(0)) loaded[kDepth] = {};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) token[i] = first + i * kTurns < rows ? __ldg(tokens + first + i * kTurns) : -1;
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        if (token[i] >= 0) loaded[i] = load(token[i]);
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        if (token[i] >= 0) use(first + i * kTurns, token[i], loaded[i]);
    }
  }
};

// Adds up the lanes of a column, in a fixed order.
__device__ inline void sum_turns(float (&sum)[8]) {
#pragma unroll
  for (int apart = kWarpColumns; apart < kLanes; apart *= 2)
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += __shfl_xor_sync(kAllLanes, sum[i], apart);
}

// Divides by a tile's size, and rounds. An empty tile counts as one token; a size out of range gives NaN.
template <class T>
__device__ inline uint4 per_token(float (&x)[8], int size, int volume) {
  const float divisor = size < 0 || size > volume ? not_a_number() : max(size, 1);
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] /= divisor;
  return pack8<T>(x);
}
