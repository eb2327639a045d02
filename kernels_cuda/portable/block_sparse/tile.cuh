// A step's rows in shared memory, and the two `mma.sync` matmuls that take them as their B operand.
//
// A warp's A operands and accumulators have the layout of fragments.cuh. It may hold several quarters of 16 stationary
// rows, which then share every `ldmatrix`.
#pragma once
#include "list.cuh"
#include "mma.cuh"

constexpr int kStep = 2 * kQuarter;  // streamed rows in a stage of the pipeline
constexpr int kRowBytes = 128;       // of a slab, which holds 64 channels
constexpr int kSlabBytes = kStep * kRowBytes;

// The 16-byte chunks of a slab's row are swizzled by the row's number, which keeps both `cp.async` and `ldmatrix` free
// of bank conflicts. Padded rows would take fewer registers, but measure up to 11% slower.
template <int D>
struct alignas(kRowBytes) SharedTile {
  uint4 slabs[D / 64][kStep][8];

  // The shared address of a chunk in the first slab.
  __device__ uint32_t address(int row, int chunk) const {
    return __cvta_generic_to_shared(this) + row * kRowBytes + (chunk ^ row % 8) * sizeof(uint4);
  }
};

// Loads the four 8 x 8 matrices of 16 rows by 16 channels. `address` is the lane's for the first rows and channels.
template <bool kTransposed>
__device__ inline void load_16x16(uint32_t (&b)[2][2], uint32_t address, int quarter, int channels) {
  address = (address ^ channels % 64 * 2) + channels / 64 * kSlabBytes + quarter * kQuarter * kRowBytes;
  ldmatrix<kTransposed>(reinterpret_cast<uint32_t(&)[4]>(b), address);
}

// Adds a · b to the 16 columns of `acc` from `column` on. `a` is the operand's 16 columns from `depth` on.
template <class T, int N, int K>
__device__ inline void mma_16x16(float (&acc)[N], int column, const uint32_t (&a)[K], int depth,
                                 const uint32_t (&b)[2][2]) {
  const auto& a_part = reinterpret_cast<const uint32_t(&)[4]>(a[depth / 4]);
  mma<T>(reinterpret_cast<float(&)[4]>(acc[column / 2]), a_part, b[0]);
  mma<T>(reinterpret_cast<float(&)[4]>(acc[column / 2 + 4]), a_part, b[1]);
}

// acc += a · bᵀ, where b is the 2 N rows of `tile` from row `first` on.
template <class T, int kHeld, int N, int D>
__device__ inline void gemm_nt(float (&acc)[kHeld][N], const uint32_t (&a)[kHeld][D / 4], const SharedTile<D>& tile,
                               int first) {
  const uint32_t address = tile.address(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
#pragma unroll
  for (int channel = 0; channel < D; channel += 16) {
#pragma unroll
    for (int row = 0; row < 2 * N; row += kQuarter) {
      uint32_t b[2][2];
      load_16x16<false>(b, address, (first + row) / kQuarter, channel);
#pragma unroll
      for (int held = 0; held < kHeld; ++held) mma_16x16<T>(acc[held], row, a[held], channel, b);
    }
  }
}

// acc += a · b, where b is the 4 K rows of `tile` from row `first` on.
template <class T, int kHeld, int K, int D>
__device__ inline void gemm_nn(float (&acc)[kHeld][D / 2], const uint32_t (&a)[kHeld][K], const SharedTile<D>& tile,
                               int first) {
  const uint32_t address = tile.address(lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int row = 0; row < 4 * K; row += kQuarter) {
#pragma unroll
    for (int channel = 0; channel < D; channel += 16) {
      uint32_t b[2][2];
      load_16x16<true>(b, address, (first + row) / kQuarter, channel);
#pragma unroll
      for (int held = 0; held < kHeld; ++held) mma_16x16<T>(acc[held], channel, a[held], row, b);
    }
  }
}

// Overwrites the columns of `scores` whose bit in `visible` is not set.
template <int N>
__device__ inline void apply_mask(float (&scores)[N], uint32_t visible, float fill) {
  visible >>= 2 * quad_lane();
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = visible >> (i / 4 * 8 + i % 2) & 1 ? scores[i] : fill;
}
