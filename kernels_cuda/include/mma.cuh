// `mma.sync`, `ldmatrix` and `movmatrix`: the warp-wide matrix instructions that every chip from sm80 on has.
#pragma once
#include "numbers.cuh"

// c[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and p = 2 (lane % 4), a lane's fragments are
//   a: pairs along k from (g, p), (g + 8, p), (g, p + 8), (g + 8, p + 8)
//   b: pairs along k from (p, g), (p + 8, g)
//   c: (g, p), (g, p + 1), (g + 8, p), (g + 8, p + 1)
template <class T>
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  static_assert(kIsBf16OrFp16<T>, "mma takes bf16 or fp16");
#define TW_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kIsBf16<T>) TW_MMA("bf16");
  else TW_MMA("f16");
#undef TW_MMA
}

// d[16 x 8] = c + a[16 x 32] b[32 x 8] in INT8, with the same fragments as above, but four bytes to a register. a may
// be unsigned.
template <bool kIsUnsigned>
__device__ inline void mma_int8(uint32_t* d, const uint32_t* a, const uint32_t* b, const uint32_t* c) {
#define TW_MMA(type)                                                                \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                                 \
      ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]))
  if constexpr (kIsUnsigned) TW_MMA("u8");
  else TW_MMA("s8");
#undef TW_MMA
}

// c[16 x 8] += a[16 x 256] b[256 x 8] in bits, with the same fragments again: it counts the bits that both have set.
__device__ inline void mma_and_popc(uint32_t (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Loads four matrices of 8 rows by 16 bytes from shared memory. Lanes 8 i to 8 i + 7 give the rows of matrix i.
template <bool kTransposed = false>
__device__ inline void ldmatrix(uint32_t (&words)[4], uint32_t address) {
#define TW_LDMATRIX(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (kTransposed) TW_LDMATRIX(".trans");
  else TW_LDMATRIX("");
#undef TW_LDMATRIX
}

// Transposes an 8 x 8 matrix of 16-bit values, of which a lane holds (g, p) and (g, p + 1).
__device__ inline uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
