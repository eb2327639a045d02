// The numbers of an fp8 cache, and conversions to and from them.
#pragma once
#include <type_traits>

#include "numbers.cuh"
#include "rounding.cuh"

// An E4M3 number. It is multiplied as fp16, which holds it exactly, and to which sm90 converts in one instruction.
struct fp8 {
  uint8_t bits;
};

template <class C>
constexpr bool kIsFp8 = std::is_same_v<C, fp8>;

// The type in which a cache of C is multiplied.
template <class C>
using MmaType = std::conditional_t<kIsFp8<C>, fp16, C>;

// Converts the low or the high two bytes of `word`.
__device__ inline uint32_t cvt_f16x2_e4m3x2(uint32_t word, bool is_high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(is_high ? word >> 16 : word)));
#else
  // Its NaN apart, an E4M3 number is an fp16 with an exponent bias smaller by 8.
  constexpr uint32_t kMagnitudes = 0x3f803f80;
  constexpr uint32_t kTwoToTheEighth = 0x5c005c00;
  uint32_t nans;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(is_high ? 0xb3a2 : 0x9180));  // extends each byte's sign
  pair = pair << 7 & (0x80008000 | kMagnitudes);
  // A match with E4M3's NaN sets all 16 bits, which is a NaN in fp16.
  asm("{.reg .b32 a; abs.f16x2 a, %1; set.eq.u32.f16x2 %0, a, %2;}" : "=r"(nans) : "r"(pair), "r"(kMagnitudes));
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kTwoToTheEighth), "r"(nans));
#endif
  return pair;
}

// Returns the bits of the nearest E4M3 number. It saturates, and keeps a NaN.
__device__ inline uint32_t to_e4m3(float x) {
  // Times 2^-120, an E4M3 number has its own exponent and mantissa in an fp32, subnormals included.
  const uint32_t magnitude = __float_as_uint(round_to<3>(fabsf(x), 0x1p-6f, 448) * 0x1p-120f) >> 20;
  return x != x ? 0x7f : magnitude | __float_as_uint(x) >> 31 << 7;
}
