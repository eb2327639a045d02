// The parameters of a draft attention call, and the work tile that a block owns.
#pragma once
#include "indices.cuh"
#include "rows.cuh"
#include "scalars.cuh"
#include "warps.cuh"

constexpr int kWarps = 8;
constexpr int kThreads = kLanes * kWarps;
constexpr int kWidth = 64;            // the channels of a warp
constexpr int kSteps = kWidth / 16;   // the mma steps that cover them
constexpr int kWindow = 128;          // the entries of a request's ring buffer
constexpr int kRuns = kWindow / 32;   // a run is 32 keys, or two key tiles
constexpr int kTailTile = 2 * kRuns;  // the key tile that holds the keys past the first kWindow
constexpr int kRows = 8;              // a row tile is this many (token, head) pairs

struct Params {
  const uint16_t *q, *ring;
  const void *positions, *slots, *lo, *last;
  const uint16_t* block;  // the vectors of the drafted tokens
  const float* sinks;
  uint16_t* out;

  Strides q_strides, out_strides;
  int64_t ring_slot, block_batch, positions_slot, sink_stride;  // strides, in elements
  Scalars position_type, slot_type, lo_type, last_type;
  Divisor parts, heads;  // `parts` blocks share a request, and each has up to `block_tiles` row tiles
  uint32_t ring_entry_bytes, block_token_bytes;
  int tokens, block_tiles, slot_count;
  float scale;  // includes log2(e)
};

// A lane reads eight channels from here, and eight from 32 further on.
__device__ inline int first_channel() { return threadIdx.x / kLanes * kWidth + 8 * quad_lane(); }

// Consecutive row tiles of one request.
struct WorkTile {
  int batch, first_row, request_rows, row_tiles;

  __device__ explicit WorkTile(const Params& p) {
    batch = blockIdx.x;
    first_row = p.parts.peel(batch) * p.block_tiles * kRows;
    request_rows = p.tokens * p.heads.value;
    row_tiles = min(ceil_div(request_rows - first_row, kRows), p.block_tiles);
  }

  __device__ int row(int row_tile) const { return first_row + row_tile * kRows + lane_index() / 4; }

  // Returns the offset of this lane's channels of its row. Rows past the end repeat the last.
  __device__ int64_t offset(const Params& p, const Strides& strides, int row_tile) const {
    int token = min(row(row_tile), request_rows - 1);
    const int head = p.heads.peel(token);
    return strides.of(batch, token, head) + first_channel();
  }
};
