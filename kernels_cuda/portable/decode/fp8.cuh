// E4M3 numbers, which are multiplied as fp16: it holds them exactly, and SM90 converts to it in one instruction.
#pragma once
#include <type_traits>

#include "numbers.cuh"

struct fp8 {
  uint8_t bits;
};

// The type in which values stored as C are multiplied.
template <class C>
using Operand = std::conditional_t<std::is_same_v<C, fp8>, fp16, C>;

// The low or the high two bytes of `word`, as fp16.
__device__ inline uint32_t widen(uint32_t word, bool is_high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(is_high ? word >> 16 : word)));
#else
  // Its NaN apart, an E4M3 number is an fp16 with an exponent bias smaller by 8.
  constexpr uint32_t kMagnitudes = 0x3f803f80;
  uint32_t nans;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(is_high ? 0xb3a2 : 0x9180));  // extends each byte's sign
  pair = pair << 7 & (0x80008000 | kMagnitudes);
  // A match sets all 16 bits, which is a NaN.
  asm("{.reg .b32 a; abs.f16x2 a, %1; set.eq.u32.f16x2 %0, a, %2;}" : "=r"(nans) : "r"(pair), "r"(kMagnitudes));
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x5c005c00), "r"(nans));
#endif
  return pair;
}
