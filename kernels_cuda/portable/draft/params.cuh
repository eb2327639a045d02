// What a draft attention call is, and how a block deals it to its warps.
#pragma once
#include "indices.cuh"
#include "rows.cuh"
#include "scalars.cuh"
#include "warps.cuh"

constexpr int kWarps = 8, kThreads = kLanes * kWarps;
constexpr int kWidth = 64, kSteps = kWidth / 16;    // a warp's channels
constexpr int kWindow = 128, kRuns = kWindow / 32;  // a run is 32 keys
constexpr int kTail = 2 * kRuns;                    // the tile of the keys past the first kWindow
constexpr int kRows = 8;                            // of a row tile: (token, head) pairs

// Mirrors `Attention` in ops/draft/backend.py and `AttentionLayout` in ops/draft/cubin.py.
struct Params {
  const uint16_t *q, *ring;
  const void *positions, *slots, *lo, *last;
  const uint16_t* block;
  const float* sinks;
  uint16_t* out;

  Strides q_strides, out_strides;
  int64_t ring_slot, block_batch, positions_slot, sink_stride;
  Scalars position_type, slot_type, lo_type, last_type;
  Divisor parts, heads;  // parts: the blocks of a request
  uint32_t ring_entry_bytes, block_token_bytes;
  int tokens, block_tiles, slot_count;
  float scale;  // to base 2
};

// A lane reads eight channels from here, and eight from 32 further on.
__device__ inline int first_channel() { return threadIdx.x / kLanes * kWidth + 8 * quad_lane(); }
