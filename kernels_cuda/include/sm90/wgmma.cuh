// Asynchronous warpgroup matmuls on tiles of 64 rows. fragments.cuh describes the layout of their registers.
#pragma once
#include "fragments.cuh"
#include "numbers.cuh"
#include "sm90/ptx.cuh"

// 64 rows of D channels in shared memory, as slabs of 64 channels in the 128-byte swizzle that TMA writes.
template <int D>
struct alignas(1024) SharedTile {
  uint4 slabs[D / 64][64][8];

  __device__ uint4& chunk(int row, int index) { return slabs[index / 8][row][(index ^ row) % 8]; }
};

// Copies this warp's 16 rows into its warpgroup's tile. A wgmma may read them after `fence_proxy_async` and a barrier.
template <int D>
__device__ inline void load_tile(SharedTile<D>& tile, const Rows& x, const RowPair& at) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  uint4 chunks[D / 16];
  load_chunks(chunks, x, at);
#pragma unroll
  for (int i = 0; i < D / 16; ++i) tile.chunk(row + i % 2 * 8, i / 2 * 4 + quad_lane()) = chunks[i];
}

namespace wgmma {

template <class T>
constexpr bool kIsOperandType = kIsBf16<T>;
template <>
constexpr bool kIsOperandType<fp16> = true;

constexpr int kSlabBytes = 64 * 128;

// Describes an operand that starts `offset` bytes into a tile: it has the 128-byte swizzle, and each 8 rows lie 1024
// bytes after the 8 before. The slab stride counts only for transposed operands.
__device__ inline uint64_t descriptor(const void* tile, int offset) {
  const uint32_t low = (shared_address(tile) >> 4 | kSlabBytes >> 4 << 16) + (offset >> 4);
  return uint64_t(1024 >> 4 | 1 << 30) << 32 | low;
}

// Describes the k-th 16 channels of every row.
__device__ inline uint64_t channel_slice(const void* tile, int k) {
  return descriptor(tile, k / 4 * kSlabBytes + k % 4 * 32);
}

// Describes the k-th 16 rows, with all their channels.
__device__ inline uint64_t row_slice(const void* tile, int k) { return descriptor(tile, k * 16 * 128); }

#define TW_4(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define TW_16(c, d, i) TW_4(c, d, i), TW_4(c, d, i + 4), TW_4(c, d, i + 8), TW_4(c, d, i + 12)
#define TW_32(c, d, i) TW_16(c, d, i), TW_16(c, d, i + 16)
#define TW_FIRST_32                                        \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TW_NEXT_32                                                   \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TW_MMA(shape, operands, ...)                                                              \
  static_assert(kIsOperandType<T>, "wgmma operands must be bf16 or fp16");                        \
  if constexpr (kIsBf16<T>)                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  else                                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__)

// A is in registers in the first two forms, and in shared memory in the third.
template <class T, bool kAccumulate, bool kTransposeB>
__device__ inline void mma_async(float (&d)[32], const uint32_t* a, uint64_t b) {
  TW_MMA("m64n64k16", "{" TW_FIRST_32 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;",
         TW_32("+f", d, 0)
         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAccumulate)), "n"(int(kTransposeB)));
}

template <class T, bool kAccumulate, bool kTransposeB>
__device__ inline void mma_async(float (&d)[64], const uint32_t* a, uint64_t b) {
  TW_MMA("m64n128k16", "{" TW_FIRST_32 "," TW_NEXT_32 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;",
         TW_32("+f", d, 0), TW_32("+f", d, 32)
         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAccumulate)), "n"(int(kTransposeB)));
}

template <class T, bool kAccumulate>
__device__ inline void mma_async(float (&d)[32], uint64_t a, uint64_t b) {
  TW_MMA("m64n64k16", "{" TW_FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;",
         TW_32("+f", d, 0)
         : "l"(a), "l"(b), "n"(int(kAccumulate)));
}

// The 8-bit forms take 32 columns of A, from registers. The first is INT8. The others are FP8, and have eight more
// columns than a head: see block_sparse/int8.cuh.
template <bool kAccumulate>
__device__ inline void mma_async_8bit(int (&d)[32], const uint32_t* a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" TW_FIRST_32 "}, {%32,%33,%34,%35}, %36, %37;"
               : TW_32("+r", d, 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAccumulate)));
}

template <bool kAccumulate>
__device__ inline void mma_async_8bit(float (&d)[36], const uint32_t* a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 {" TW_FIRST_32
               ",%32,%33,%34,%35}, {%36,%37,%38,%39}, %40, %41, 1, 1;"
               : TW_32("+f", d, 0), TW_4("+f", d, 32)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAccumulate)));
}

template <bool kAccumulate>
__device__ inline void mma_async_8bit(float (&d)[68], const uint32_t* a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" TW_FIRST_32 "," TW_NEXT_32
               ",%64,%65,%66,%67}, {%68,%69,%70,%71}, %72, %73, 1, 1;"
               : TW_32("+f", d, 0), TW_32("+f", d, 32), TW_4("+f", d, 64)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAccumulate)));
}

#undef TW_MMA
#undef TW_NEXT_32
#undef TW_FIRST_32
#undef TW_32
#undef TW_16
#undef TW_4

// Keeps the compiler from moving accesses to these registers across a `fence` or a `wait_group`. It emits nothing.
template <int N>
__device__ inline void fence_operand(float (&d)[N]) {
#pragma unroll
  for (float& x : d) asm volatile("" : "+f"(x)::"memory");
}

template <class Word, int N>
__device__ inline void fence_operand(Word (&a)[N]) {
#pragma unroll
  for (Word& x : a) asm volatile("" : "+r"(x)::"memory");
}

// Works around a fault of ptxas 12.9: if a loop never writes an A operand, ptxas can hand its registers to a later
// matmul of the same shape in that loop. This writes them, with a `zero` that the compiler cannot see through.
// tests/build/test_sass.py looks for the fault.
template <int N>
__device__ inline void rewrite_operand(uint32_t (&a)[N], uint32_t zero) {
#pragma unroll
  for (uint32_t& x : a) x ^= zero;
  fence_operand(a);
}

__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kPending groups. `operands` are the registers that the finished ones read or wrote.
template <int kPending = 0, class... Arrays>
__device__ inline void wait_group(Arrays&... operands) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (fence_operand(operands), ...);
}

// Each gemm below issues its instructions as one group, and returns without waiting for it.

// Issues acc = a · bᵀ, with a in registers.
template <class T, int D>
__device__ inline void gemm_nt(float (&acc)[32], const uint32_t (&a)[D / 4], const SharedTile<D>& b) {
  fence();
  mma_async<T, false, false>(acc, a, channel_slice(&b, 0));
#pragma unroll
  for (int k = 1; k < D / 16; ++k) mma_async<T, true, false>(acc, a + 4 * k, channel_slice(&b, k));
  commit_group();
}

// Issues acc = a · bᵀ, with the first kShared slices of 16 channels of a in shared memory, and the others in registers.
template <class T, int kShared, int D>
__device__ inline void gemm_nt(float (&acc)[32], const SharedTile<64>& first,
                               const uint32_t (&rest)[D / 4 - 4 * kShared], const SharedTile<D>& b) {
  fence();
  mma_async<T, false, false>(acc, rest, channel_slice(&b, kShared));
#pragma unroll
  for (int k = 1; k < D / 16 - kShared; ++k)
    mma_async<T, true, false>(acc, rest + 4 * k, channel_slice(&b, kShared + k));
#pragma unroll
  for (int k = 0; k < kShared; ++k) mma_async<T, true>(acc, channel_slice(&first, k), channel_slice(&b, k));
  commit_group();
}

// Issues acc = a · bᵀ, or acc += a · bᵀ, with a in shared memory.
template <class T, bool kAccumulate = false, int D>
__device__ inline void gemm_nt(float (&acc)[32], const SharedTile<D>& a, const SharedTile<D>& b) {
  fence();
  mma_async<T, kAccumulate>(acc, channel_slice(&a, 0), channel_slice(&b, 0));
#pragma unroll
  for (int k = 1; k < D / 16; ++k) mma_async<T, true>(acc, channel_slice(&a, k), channel_slice(&b, k));
  commit_group();
}

// Issues acc += a · b, over as many rows of b from `first_row` on as a has columns. An earlier matmul may still be
// adding to acc, so the caller fences it.
template <class T, int D, int N>
__device__ inline void gemm_nn_rows(float (&acc)[D / 2], uint32_t (&a)[N], const SharedTile<D>& b, int first_row) {
  fence_operand(a);
  fence();
#pragma unroll
  for (int k = 0; k < N / 4; ++k) mma_async<T, true, true>(acc, a + 4 * k, row_slice(&b, first_row / 16 + k));
  commit_group();
}

// Issues acc += a · b, with a 64 × 64 matrix a in registers.
template <class T, int D>
__device__ inline void gemm_nn(float (&acc)[D / 2], uint32_t (&a)[16], const SharedTile<D>& b) {
  fence_operand(acc);
  gemm_nn_rows<T>(acc, a, b, 0);
}

// Issues acc = a · bᵀ, or acc += a · bᵀ, in 8 bits, with b at `offset` bytes from `base`. Unswizzled, its core
// matrices of 8 rows by 16 bytes lie kRowStride bytes apart from one 8 rows to the next, and kDepthStride along a row.
template <int kRowStride, int kDepthStride, bool kAccumulate = false, class Acc, int K>
__device__ inline void gemm_8bit(Acc& acc, uint32_t (&a)[K], const void* base, uint32_t offset) {
  const auto slice = [&](int k) {
    const uint32_t first = shared_address(base) >> 4 | kDepthStride >> 4 << 16;
    return uint64_t(kRowStride >> 4) << 32 | first + (offset >> 4) + k * (2 * kDepthStride >> 4);
  };
  fence_operand(a);
  fence();
  mma_async_8bit<kAccumulate>(acc, a, slice(0));
#pragma unroll
  for (int k = 1; k < K / 4; ++k) mma_async_8bit<true>(acc, a + 4 * k, slice(k));
  commit_group();
}

}  // namespace wgmma
