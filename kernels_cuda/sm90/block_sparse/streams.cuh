// How the 16-bit kernels read the two streamed tensors: in place, through a tensor map for each shape of piece.
#pragma once
#include "block_sparse/schedule.cuh"
#include "sm90/wgmma.cuh"

template <int D>
struct TilePair {
  static constexpr int kHeadDim = D;

  SharedTile<D> tiles[2];
};

struct Streams {
  TensorMap maps[2][10];
  int batch[2], head[2];  // a map has only five axes, so samples and heads share the last, with these strides

  static constexpr bool kReadsInPlace = true;

  // Issues the copies that put a piece into a stage, from this quarter on.
  template <int D>
  __device__ void load(TilePair<D>& stage, int quarter, const WorkTile& work, const Piece& piece, bool,
                       Mbarrier& done) const {
    // Unrolled, the four copies' operands would take so many uniform registers that a pair's producer spills.
#pragma unroll 1
    for (int tensor = 0; tensor < 2; ++tensor) {
      const int last = work.batch * batch[tensor] + work.head * head[tensor];
#pragma unroll
      for (int slab = 0; slab < D / 64; ++slab)
        tma_load(stage.tiles[tensor].slabs[slab][16 * quarter], maps[tensor][piece.map], 64 * slab, piece.w, piece.h,
                 piece.t, last, done);
    }
  }

  // One warp zeroes the second tensor's rows whose bit in `kept` is not set.
  template <int D>
  static __device__ void zero_values(TilePair<D>& stage, const uint32_t (&kept)[2]) {
#pragma unroll 1
    for (int row = lane_index() / 8; row < 64; row += 4) {
#pragma unroll
      for (auto& slab : stage.tiles[1].slabs)
        if (!(kept[row / 32] >> row % 32 & 1)) slab[row][lane_index() % 8] = {};
    }
  }
};
