// What a decode call is, and which part of it a block owns.
#pragma once
#include "indices.cuh"
#include "rows.cuh"
#include "scalars.cuh"
#include "warps.cuh"

constexpr int kWarps = 8, kThreads = kLanes * kWarps;
constexpr int kRows = 16;  // of a block: (token, query head) pairs that read one KV head
constexpr int kStep = 16;  // keys

// Mirrors `POINTERS` and `Layout` in ops/decode/cubin.py. Pointers from `lse` on may be null.
struct Params {
  const void *q, *k, *v;
  void* out;
  float* lse;
  const void *lengths, *starts, *pages, *sinks, *k_scale, *v_scale;
  float* partials;  // [units, splits, block_rows, dim + 4]
  int* counters;    // [units]: zero before and after

  Strides q_strides, k_strides, v_strides, out_strides;
  int64_t v_channel, pages_row;  // strides; v_channel: of a transposed v
  Scalars length_type, start_type, page_type, sink_type, k_scale_type, v_scale_type;
  Divisor row_tiles, kv_heads, splits, group, page_size, chunk_count, quads;  // quads: dim / 4
  int tokens, block_rows, capacity, page_count, window, least_chunk, team_bits;
  float scale, softcap, v_factor;
};

// A unit is up to kRows rows of one sequence and KV head. A long one is split over blocks, by its own length alone.
struct Block {
  int batch, kv_head, first_row, rows, unit, split;
  int length, first_key;  // no query sees a key outside [first_key, length)
  int from, to, splits;   // this block's keys, and how many blocks have any
  bool is_poisoned;       // by a length or a start out of range

  __device__ explicit Block(const Params& p) {
    batch = blockIdx.x;
    const int tile = p.row_tiles.peel(batch);
    kv_head = p.kv_heads.peel(batch), split = p.splits.peel(batch);
    unit = (batch * p.kv_heads.value + kv_head) * p.row_tiles.value + tile;
    first_row = tile * p.block_rows, rows = min(p.tokens * int(p.group.value) - first_row, p.block_rows);
  }

  __device__ void find_keys(const Params& p) {
    length = p.lengths ? p.length_type.integer(p.lengths, batch) : p.capacity;
    const int start = p.starts ? p.start_type.integer(p.starts, batch) : 0;
    is_poisoned = uint32_t(length) > p.capacity || uint32_t(start) > p.capacity;
    if (is_poisoned) length = 0;
    first_key = is_poisoned ? 0 : max(start, length - p.tokens + 1 - p.window);
    from = first_key & -kStep, to = length, splits = 1;
    if (p.splits.value == 1) return;
    constexpr int kRound = kStep * kWarps;
    const int keys = max(to - from, 1), chunk = max((p.chunk_count.divide(keys - 1) + kRound) & -kRound, p.least_chunk);
    splits = (keys - 1) / chunk + 1, from += min(split, splits) * chunk, to = min(to, from + chunk);
  }

  struct Query {
    int token, head;
  };

  __device__ Query query(const Params& p, int row) const {
    int token = first_row + row;
    const int member = p.group.peel(token);
    return {token, int(kv_head * p.group.value + member)};
  }
};
