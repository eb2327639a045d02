// Who works on what in the block-sparse kernels. ops/vsa/slots.py explains groups, wholes and quarters.
//
// One side of the attention stays still: each consumer warpgroup holds one group of it. An item is the pair of
// groups that a block holds, in one head. The other side streams past in steps of one whole or four quarters.
#pragma once
#include "sm90/fragments.cuh"
#include "sm90/hopper.cuh"

constexpr int kConsumers = 2, kThreads = (kConsumers + 1) * kWarpgroup;

// One box of the streamed side. Mirrors the rows of the table in ops/vsa/cubin/pieces.py.
struct alignas(16) Piece {
  int w, h, t, map;  // its corner, and which of the tensor maps has its shape
  int tile, rank;    // rank: where it starts within its tile; valid only with `sizes`
  int slot;
  uint32_t rows;  // a bit for each of 16 rows that is no padding
};

// The two streamed tensors. Batch and head share one coordinate.
struct Streams {
  TensorMap maps[2][10];
  int batch[2], head[2];
};

// Mirrors `Schedule` in ops/vsa/cubin/schedule.py.
struct Schedule {
  uint32_t* counter;       // of items finished, modulo `work_tiles`: zero before and after
  const int* tokens;       // [groups, 64]
  const int* tiles;        // [groups, 4]
  const int* order;        // [masks, groups], or null for 0, 1, 2, …
  const uint32_t* bits;    // [masks, rows, words], or null to select everything
  uint32_t* selected;      // [masks, launch_groups, selected_words]: from sparse_select.cu, and null if `bits` is
  const Piece* pieces;     // wholes, then quarters
  const int* piece_tiles;  // their `tile` again, dense for sparse_select.cu
  const int* sizes;        // of the streamed tiles, if they are known only on the GPU
  const float* stats;      // [batch * heads, slots, width] to stream along, or null
  int work_tiles, heads, groups;
  int first_group, launch_groups;  // the stretch of `order` that this launch takes
  int masks, mask_batch, mask_head, rows, words, selected_words;
  int piece_count, wholes, volume, slots;

  __device__ int group(int mask, int turn) const {
    return order ? __ldg(order + int64_t(mask) * groups + first_group + turn) : first_group + turn;
  }
};

struct Item {
  int batch, head, pair, mask;

  __device__ Item(const Schedule& s, uint32_t index) {
    // Heads follow each other, for L2. The last two share their turn, or the last one's long items would end alone.
    const uint32_t pairs = s.launch_groups / kConsumers, late = index - (s.work_tiles - 2 * pairs);
    if (s.work_tiles > pairs && late < 2 * pairs) index += late % 2 * pairs + late / 2 - late;
    pair = index % pairs, head = index / pairs % s.heads, batch = index / pairs / s.heads;
    mask = batch * s.mask_batch + head * s.mask_head;
  }

  __device__ int turn(int consumer) const { return pair * kConsumers + consumer; }
  __device__ int group(const Schedule& s, int consumer) const { return s.group(mask, turn(consumer)); }
};

// The rows that a consumer's lane holds during one item.
struct Place : RowPair {
  int tile, slot;  // tile: -1 if the warp has no rows. slot: of the first row.

  static __device__ Place of(const Schedule& s, int index) {
    const Item item(s, index);
    const int group = item.group(s, warp_index() / 4), warp = warp_index() % 4;
    const int slot = 64 * group + 16 * warp + threadIdx.x % 32 / 4;
    return {{item.batch, item.head, {__ldg(s.tokens + slot), __ldg(s.tokens + slot + 8)}},
            uniform(__ldg(s.tiles + 4 * group + warp)), slot};
  }
};
