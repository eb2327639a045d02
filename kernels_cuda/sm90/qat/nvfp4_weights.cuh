// NVFP4 rounding of attention weights on Hopper, at three instructions a weight.
//
// Scaled by 2^-126, the values of E2M1 are the bf16 numbers with one mantissa bit, subnormals included. So rounding is
// an add and a mask on the bits of two weights at once. Ties go up: a weight is itself approximate, so none is exact.
#pragma once
#include "numbers.cuh"

namespace nvfp4 {

// A lifted scale is a scale times this. Dividing a weight by it also scales the weight by 2^-126.
constexpr float kLift = 0x1p126f;

// Rounds two NVFP4 groups' scales to E4M3, given each group's largest weight over 6. The results are exact as fp16, so
// they can be compared in that form.
__device__ inline __half2 scales(float low, float high) {
  uint32_t pair;
  asm("{.reg .b16 e; cvt.rn.satfinite.e4m3x2.f32 e, %1, %2; cvt.rn.f16x2.e4m3x2 %0, e;}"
      : "=r"(pair)
      : "f"(high), "f"(low));
  return reinterpret_cast<const __half2&>(pair);
}

// Inverts a lifted scale. A zero gives infinity, which is harmless: `round` saturates, then multiplies by that zero.
__device__ inline float inverse(float lifted) { return rcp_approx(lifted); }

// Takes two weights, each times its `inverse`, and their lifted scales as bf16. Returns the quantised weights as bf16.
__device__ inline uint32_t round(float low, float high, uint32_t lifted) {
  constexpr uint32_t kHalfStep = 0x00200020;
  constexpr uint32_t kSix = 0x01c001c0;
  constexpr uint32_t kKept = 0xffc0ffc0;
  const uint32_t upper_halves = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  uint32_t pair = __viaddmin_u16x2(upper_halves, kHalfStep, kSix) & kKept;
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(lifted));
  return pair;
}

}  // namespace nvfp4
