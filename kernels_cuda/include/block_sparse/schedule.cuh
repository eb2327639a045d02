// Who works on what in the block-sparse kernels. docs/kernels.md explains it with a picture, and
// src/tileway/ops/block_sparse/slots.py cuts the tiles into pieces (wholes and quarters) and groups.
//
// One side of the attention is stationary: a consumer, which is four warps, holds one group of 64 of its rows. A work
// tile is the groups that a block's consumers hold, in one head. The other side streams past them in steps of one
// whole or four quarters.
#pragma once
#include "fragments.cuh"

constexpr int kPair = 2;

// A consumer mask says which consumers take a piece or a step. For a pair of consumers it is stored as an index: 0 or 1
// for that consumer alone, and kBoth for both.
constexpr int kBoth = 2;

// One box of the streamed side: a whole of 64 rows, or a quarter of 16.
struct alignas(16) Piece {
  int w, h, t, map;  // its corner, and which of the tensor maps has its shape
  int tile, rank;    // its tile, and the row of that tile where it starts; `rank` is valid only with Schedule::sizes
  int slot;          // its first slot among the streamed side's groups
  uint32_t rows;     // 16 bits, set for the rows that are not padding
};

// The portable kernels have no `counter`, `selected`, `pieces` or `wholes`, and are never staggered or paced.
// See portable/block_sparse/list.cuh.
struct Schedule {
  uint32_t* counter;       // [2]: work tiles claimed, and started. Both wrap, so they are zero between launches
  const int* tokens;       // [batch * heads or 1, groups, 64]: each stationary slot's token, or -1
  const int* tiles;        // [groups, 4]: the tile of each warp's 16 slots, or -1
  const int* order;        // [masks, groups]: the order in which the groups run, or null for 0, 1, 2, …
  const uint32_t* bits;    // [masks, rows, words]: the streamed tiles that each stationary tile selects; null for all
  uint32_t* selected;      // [masks, launch_groups, selected_words]: the pieces that each group selects; null for all
  const Piece* pieces;     // [piece_count]: the wholes, then the quarters
  const int* piece_tiles;  // [piece_count]: each piece's `tile` again, dense for the kernel that writes `selected`
  const int* sizes;        // the streamed tiles' sizes if only the GPU knows them, or null
  const float* stats;      // [batch * heads, slots, width]: row statistics that stream along (backward.cuh), or null
  const int* streamed;     // [batch or 1, slots]: each streamed slot's token, or -1; Hopper's may be null
  const float* log_sizes;  // [batch, slots]: the logarithm of each summary's size (summaries.cuh), or null
  int work_tiles, heads, groups;
  int tokens_head;                   // the stride from a head to its `tokens`, or 0 if all heads share them
  int summary_groups;                // how many of the first streamed groups hold summaries
  int first_summarized;              // the tile that summary 0 stands for
  int streamed_batch;                // the stride from a sample to its row of `streamed`
  int sharing_heads;                 // how many stationary heads in a row read the same streamed head (GQA)
  int first_group, launch_groups;    // the stretch of `order` that this launch takes
  int masks, mask_batch, mask_head;  // the number of masks, and the strides from a sample and a head to their mask
  int rows, words, selected_words;
  int piece_count, wholes, volume, slots;  // these describe the streamed side; `volume` is a full tile's size
  int is_staggered, is_paced;              // see sm90/block_sparse/trio_sweep.cuh

  // Returns the group at this position of the launch.
  __device__ int group(int mask, int position) const {
    return order ? __ldg(order + int64_t(mask) * groups + first_group + position) : first_group + position;
  }

  __device__ const int* tokens_of(int batch, int head) const {
    return tokens + uint32_t(batch * heads + head) * tokens_head;
  }
};

// What a block holds at a time: `size` groups of one head. That is two or three on Hopper, and one on the other chips.
struct WorkTile {
  int batch, head, first, mask;  // first: its first group's position in the launch

  WorkTile() = default;

  // Work tiles run head by head, so that L2 holds the streamed side. The last two heads are interleaved: otherwise
  // the last head's longest work tiles would start late, and still run when all others have ended. A staggered launch
  // is long enough to do without, and needs all of L2 for one head.
  __device__ WorkTile(const Schedule& s, uint32_t index, uint32_t size) {
    const uint32_t per_head = (s.launch_groups + size - 1) / size;
    const uint32_t late = index - (s.work_tiles - 2 * per_head);  // wraps around before the last two heads
    if (!s.is_staggered && s.work_tiles > per_head && late < 2 * per_head)
      index += late % 2 * per_head + late / 2 - late;
    first = index % per_head * size;
    head = index / per_head % s.heads;
    batch = index / per_head / s.heads;
    mask = batch * s.mask_batch + head * s.mask_head;
  }

  __device__ int streamed_head(const Schedule& s) const { return head / uint32_t(s.sharing_heads); }
  __device__ int position(int consumer) const { return first + consumer; }
  __device__ int group(const Schedule& s, int consumer) const { return s.group(mask, position(consumer)); }
};

// Writes `fill` to a step's scores in the quarters whose bit in `selected` is not set, and in the columns whose bit in
// `rows` is not set.
__device__ inline void fill_masked(float (&scores)[32], uint32_t selected, const uint32_t (&rows)[2], float fill) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const uint32_t visible = selected >> quarter & 1 ? rows[quarter / 2] >> 2 * quad_lane() : 0;
#pragma unroll
    for (int i = 8 * quarter; i < 8 * quarter + 8; ++i)
      scores[i] = visible >> (i / 4 % 4 * 8 + i % 2) & 1 ? scores[i] : fill;
  }
}

// The two stationary rows that a lane holds of one quarter.
struct LaneRows : RowPair {
  int tile;  // the quarter's tile, or -1 if it has no rows
  int slot;  // the first row's slot; the second row's is 8 more

  static __device__ LaneRows of(const Schedule& s, const WorkTile& work, int group, int quarter) {
    const int slot = 64 * group + 16 * quarter + fresh_thread() % 32 / 4;
    const int* tokens = s.tokens_of(work.batch, work.head) + slot;
    return {{work.batch, work.head, {__ldg(tokens), __ldg(tokens + 8)}},
            uniform(__ldg(s.tiles + 4 * group + quarter)), slot};
  }

  // A pair of consumers is warps 0 to 7, and each warp holds one quarter.
  static __device__ LaneRows of(const Schedule& s, int work_index) {
    const WorkTile work(s, work_index, kPair);
    const int group = work.group(s, warp_index() / 4);
    return of(s, work, group, warp_index() % 4);
  }

  // Does the same for an epilogue. It hides the index from the compiler, which would otherwise keep the prologue's
  // result in registers all through the main loop.
  static __device__ LaneRows recomputed(const Schedule& s, int work_index) {
    asm volatile("" : "+r"(work_index));
    return of(s, work_index);
  }
};
