// The parameters of a decode call, and the work tile that a block owns.
#pragma once
#include "indices.cuh"
#include "rows.cuh"
#include "scalars.cuh"
#include "warps.cuh"

constexpr int kWarps = 8;
constexpr int kThreads = kLanes * kWarps;
constexpr int kStep = 16;  // the keys that a warp takes in one iteration

// A row is a (token, query head) pair. A unit is `block_rows` rows, at most 16, of one sequence and one KV head.
// The pointers from `lse` on may be null.
struct Params {
  const void* q;
  void *k, *v, *out;
  float* lse;
  const void *lengths, *starts, *page_table, *sinks, *k_scale, *v_scale, *q_lengths, *k_new, *v_new;
  float* partials;  // [units, splits, block_rows, dim + 4]
  int* counters;    // [units]: zero before and after the call

  Strides q_strides, k_strides, v_strides, out_strides;
  int64_t v_channel, pages_row;  // the strides of a transposed v's channels, and of the page table's rows
  Scalars length_type, q_length_type, start_type, page_type, sink_type, k_scale_type, v_scale_type;
  // `group` is the query heads of a KV head, and `quads` is dim / 4. Split-KV launches `splits` blocks for a unit, and
  // cuts its keys into at most `chunk_count` runs of at least `least_chunk`.
  Divisor row_tiles, kv_heads, splits, group, page_size, chunk_count, quads;
  // A team of 2^team_bits warps covers the channels of one head.
  int tokens, block_rows, capacity, page_count, window, least_chunk, team_bits;
  // `k_factor` and `v_factor` are the scales that came as numbers. `scale` already has the first in it.
  float scale, softcap, k_factor, v_factor;
  Strides k_new_strides, v_new_strides;
};

// A sequence's entry in a vector that may be null.
struct Count : Index {
  __device__ Count(const void* data, const Scalars& layout, int batch, int otherwise) : Index(data, layout, batch) {
    low = otherwise;
    load(data != nullptr);
  }

  // Tells whether the count is above `most`, or negative.
  __device__ bool exceeds(int most) const { return (high != 0) | (uint32_t(low) > most); }
};

// One split of one unit. How a unit's keys are split depends on no other sequence's length.
struct WorkTile {
  int batch, kv_head, first_row, rows, unit, split;
  int tokens, first_new;  // how many new tokens the sequence has, and the position of the first
  int first_key;          // no row sees an earlier key
  int begin, end;         // this split's keys
  int first_written;      // the block appends the keys from here to `end`
  int splits;             // how many of the unit's splits have any keys
  bool is_poisoned;       // a length or the start is out of range, so the output is NaN and nothing is written

  // This reads no global memory, so it may run before the PDL wait.
  __device__ explicit WorkTile(const Params& p) {
    batch = blockIdx.x;
    const int row_tile = p.row_tiles.peel(batch);
    kv_head = p.kv_heads.peel(batch);
    split = p.splits.peel(batch);
    unit = (batch * p.kv_heads.value + kv_head) * p.row_tiles.value + row_tile;
    first_row = row_tile * p.block_rows;
    rows = min(p.tokens * int(p.group.value) - first_row, p.block_rows);
  }

  // Finds the keys that the block reads, and those that it appends. With `reads_back` it reads new keys from the cache,
  // so it must also write those of earlier units.
  __device__ void find_keys(const Params& p, bool reads_back) {
    const Count given_length(p.lengths, p.length_type, batch, p.capacity);
    const Count given_start(p.starts, p.start_type, batch, 0);
    const Count given_tokens(p.q_lengths, p.q_length_type, batch, p.tokens);
    is_poisoned = given_length.exceeds(p.capacity) | given_start.exceeds(p.capacity) | given_tokens.exceeds(p.tokens);
    const int length = is_poisoned ? 0 : given_length.low;
    const int start = is_poisoned ? 0 : given_start.low;
    tokens = is_poisoned ? 0 : given_tokens.low;
    first_new = length - tokens;

    // The unit's keys run from its first token's window to its last token.
    const int oldest = first_new + p.group.divide(first_row);
    const int newest = first_new + p.group.divide(first_row + rows - 1);
    first_key = max(start, oldest + 1 - p.window);
    begin = first_key & -kStep;
    end = oldest < length ? max(min(newest + 1, length), 0) : 0;
    splits = 1;
    if (p.splits.value > 1) take_split(p);

    // The first split also writes those of the unit's own tokens that the start hides.
    const int earliest = max(reads_back ? first_new : oldest, 0);
    first_written = p.k_new ? max(split ? begin : min(begin, oldest), earliest) : end;
  }

  // Narrows `begin` and `end` to this block's split, whose length is rounded up to a whole step for every warp.
  __device__ void take_split(const Params& p) {
    constexpr int kBlockKeys = kStep * kWarps;
    const int keys = max(end - begin, 1);
    const int split_keys = max((p.chunk_count.divide(keys - 1) + kBlockKeys) & -kBlockKeys, p.least_chunk);
    splits = (keys - 1) / split_keys + 1;
    begin += min(split, splits) * split_keys;
    end = min(end, begin + split_keys);
  }

  struct Query {
    int token, head;
  };

  __device__ Query query(const Params& p, int row) const {
    int token = first_row + row;
    const int head_in_group = p.group.peel(token);
    return {token, int(kv_head * p.group.value + head_in_group)};
  }

  // A key's offsets in the cache.
  struct Place {
    int64_t k, v;
    bool has_bad_page;
  };

  // The page table is read only for a key that `is_used`.
  __device__ Place place(const Params& p, int key, bool is_used) const {
    int page = batch;
    int slot = key;
    bool has_bad_page = false;
    if (p.page_table) {
      slot = p.page_size.peel(key);
      page = is_used ? p.page_type.integer(p.page_table, key, batch * p.pages_row) : 0;
      has_bad_page = is_used && uint32_t(page) >= p.page_count;
    }
    return {p.k_strides.of(page, slot, kv_head), p.v_strides.of(page, slot, kv_head), has_bad_page};
  }
};
