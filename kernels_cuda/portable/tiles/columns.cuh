// How the kernels that reduce over a tile, or broadcast over it, share their work.
//
// A column is eight values of one head, down all of one tile's tokens. A warp owns eight neighbouring columns, so that
// it touches whole 128-byte lines, and four lanes take turns at the tokens of each.
#pragma once
#include "indices.cuh"
#include "numbers.cuh"
#include "rows.cuh"
#include "warps.cuh"

constexpr int kThreads = 128;
constexpr int kWarpColumns = 8;
constexpr int kColumnLanes = kLanes / kWarpColumns;

struct Tiles {
  const int* tokens;  // [tiles, volume]
  const int* counts;  // [tiles]: the tokens that each tile holds
  const int* sizes;   // [tiles]: how many of them take part; unchecked
  int64_t columns;    // of the whole launch
  int tiles, volume, heads, dim;
};

struct Column {
  int64_t index;  // in a contiguous [samples, tiles, heads, dim / 8]
  int sample, tile, head, channel;
  int lane;  // among the column's kColumnLanes
  const int* tokens;

  __device__ explicit Column(const Tiles& t) {
    index = warp_in_grid() * kWarpColumns + lane_index() % kWarpColumns;
    int64_t rest = index;
    channel = 8 * peel(rest, t.dim / 8);
    head = peel(rest, t.heads);
    tile = peel(rest, t.tiles);
    sample = rest;
    lane = lane_index() / kWarpColumns;
    tokens = t.tokens + int64_t{tile} * t.volume;
  }

  template <class T>
  __device__ uint4* at(const Rows& x, int token) const {
    return reinterpret_cast<uint4*>(x.at<T>(sample, token, head) + channel);
  }

  // Calls `use(rank, token, load(token))` for this lane's share of the tile's first `rows` tokens.
  template <int kLoadsInFlight, class Load, class Use>
  __device__ void for_each_token(int rows, Load load, Use use) const {
    for (int first = lane; first < rows; first += kLoadsInFlight * kColumnLanes) {
      int token[kLoadsInFlight];
      decltype(load(0)) loaded[kLoadsInFlight] = {};
      // Look up the tokens.
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        token[i] = first + i * kColumnLanes < rows ? __ldg(tokens + first + i * kColumnLanes) : -1;
      // Issue all their loads before the first is used.
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        if (token[i] >= 0) loaded[i] = load(token[i]);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        if (token[i] >= 0) use(first + i * kColumnLanes, token[i], loaded[i]);
    }
  }
};

// Adds up the lanes of a column, in a fixed order.
__device__ inline void column_sum(float (&sum)[8]) {
#pragma unroll
  for (int distance = kWarpColumns; distance < kLanes; distance *= 2)
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += __shfl_xor_sync(kAllLanes, sum[i], distance);
}

// Divides by a tile's size, and rounds to T. An empty tile counts as one token; a size out of range gives NaN.
template <class T>
__device__ inline uint4 divide_by_size(float (&x)[8], int size, int volume) {
  const float divisor = size < 0 || size > volume ? not_a_number() : max(size, 1);
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] /= divisor;
  return pack8<T>(x);
}
