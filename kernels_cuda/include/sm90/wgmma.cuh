// Warpgroup matmuls on tiles of 64 rows.
//
// A warp holds 16 rows of an accumulator. Its element i is row lane / 4 + 8 * (i / 2 % 2) and column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2. Packed in pairs, that is also the layout of a left operand in registers.
#pragma once
#include "hopper.cuh"
#include "numbers.cuh"

// 64 rows of D channels in shared memory: slabs of 64 channels, whose 16-byte chunks are swizzled by row.
template <int D>
struct alignas(1024) Tile {
  uint4 slabs[D / 64][64][8];

  __device__ uint4& chunk(int row, int index) { return slabs[index / 8][row][(index ^ row) % 8]; }
};

namespace wgmma {

constexpr int kSlabBytes = 64 * 128;

// The 128-byte swizzle, with groups of 8 rows 1024 bytes apart. The slab stride counts only for transposed operands.
__device__ inline uint64_t descriptor(const void* tile, int offset) {
  const uint32_t low = (shared_address(tile) >> 4 | kSlabBytes >> 4 << 16) + (offset >> 4);
  return uint64_t(1024 >> 4 | 1 << 30) << 32 | low;
}

// Channels 16 * step and up, of every row.
__device__ inline uint64_t channels(const void* tile, int step) {
  return descriptor(tile, step / 4 * kSlabBytes + step % 4 * 32);
}

#define TW_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define TW_16(d, i) TW_4(d, i), TW_4(d, i + 4), TW_4(d, i + 8), TW_4(d, i + 12)
#define TW_32(d, i) TW_16(d, i), TW_16(d, i + 16)
#define TW_FIRST_32                                        \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TW_NEXT_32                                                   \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TW_MMA(shape, operands, ...)                                                               \
  if constexpr (kIsBf16<T>)                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  else                                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__)

template <class T, bool kAdd, bool kTransposed>
__device__ inline void mma(float (&d)[32], const uint32_t* a, uint64_t b) {
  TW_MMA("m64n64k16", "{" TW_FIRST_32 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;",
         TW_32(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAdd)), "n"(int(kTransposed)));
}

template <class T, bool kAdd, bool kTransposed>
__device__ inline void mma(float (&d)[64], const uint32_t* a, uint64_t b) {
  TW_MMA("m64n128k16", "{" TW_FIRST_32 "," TW_NEXT_32 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;", TW_32(d, 0),
         TW_32(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAdd)), "n"(int(kTransposed)));
}

template <class T, bool kAdd>
__device__ inline void mma(float (&d)[32], uint64_t a, uint64_t b) {
  TW_MMA("m64n64k16", "{" TW_FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;", TW_32(d, 0) : "l"(a), "l"(b), "n"(int(kAdd)));
}

#undef TW_MMA
#undef TW_NEXT_32
#undef TW_FIRST_32
#undef TW_32
#undef TW_16
#undef TW_4

// Keeps the compiler from moving accesses to these registers across a fence or a wait.
template <int N>
__device__ inline void pin(float (&d)[N]) {
#pragma unroll
  for (float& x : d) asm volatile("" : "+f"(x)::"memory");
}

template <int N>
__device__ inline void pin(uint32_t (&a)[N]) {
#pragma unroll
  for (uint32_t& x : a) asm volatile("" : "+r"(x)::"memory");
}

// ptxas 13.0 can hand the registers of a left operand that a loop never writes to a later matmul of the same shape
// in that loop. This writes them, with a `zero` that it cannot see through. test_sass.py looks for the fault.
template <int N>
__device__ inline void keep(uint32_t (&a)[N], uint32_t zero) {
#pragma unroll
  for (uint32_t& x : a) x ^= zero;
  pin(a);
}

__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kPending products, and hands their `registers` back to the compiler.
template <int kPending = 0, class... Arrays>
__device__ inline void wait(Arrays&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(registers), ...);
}

// Starts scores = a · bᵀ.
template <class T, int D>
__device__ inline void start_scores(float (&scores)[32], const uint32_t (&a)[D / 4], const Tile<D>& b) {
  fence();
  mma<T, false, false>(scores, a, channels(&b, 0));
#pragma unroll
  for (int step = 1; step < D / 16; ++step) mma<T, true, false>(scores, a + 4 * step, channels(&b, step));
  commit();
}

template <class T, bool kAdd = false, int D>
__device__ inline void start_scores(float (&scores)[32], const Tile<D>& a, const Tile<D>& b) {
  fence();
  mma<T, kAdd>(scores, channels(&a, 0), channels(&b, 0));
#pragma unroll
  for (int step = 1; step < D / 16; ++step) mma<T, true>(scores, channels(&a, step), channels(&b, step));
  commit();
}

// Starts sum += weights · b.
template <class T, int D>
__device__ inline void start_sum(float (&sum)[D / 2], uint32_t (&weights)[16], const Tile<D>& b) {
  pin(sum), pin(weights), fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) mma<T, true, true>(sum, weights + 4 * step, descriptor(&b, step * 16 * 128));
  commit();
}

}  // namespace wgmma
