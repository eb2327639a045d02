// The 16-bit types, always handled as pairs in one register, and the approximations that kernels ask for.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

using bf16 = __nv_bfloat16;
using fp16 = __half;
using fp32 = float;

template <class T>
constexpr bool kIsBf16 = false;
template <>
constexpr bool kIsBf16<bf16> = true;

// A template that picks its instruction by `kIsBf16` asserts this, or any other type would be taken for fp16.
template <class T>
constexpr bool kIsBf16OrFp16 = kIsBf16<T>;
template <>
constexpr bool kIsBf16OrFp16<fp16> = true;

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
// The first row_max of an online softmax. It is finite, so that a row that sees no key gives zeros and not NaN.
constexpr float kNoKey = -3e38f;

__device__ inline float infinity() { return __int_as_float(0x7f800000); }
__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

template <class T>
__device__ inline uint32_t pack(float low, float high) {
  static_assert(kIsBf16OrFp16<T>, "pack takes bf16 or fp16");
  uint32_t pair;
  if constexpr (kIsBf16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
__device__ inline float2 unpack(uint32_t pair) {
  static_assert(kIsBf16OrFp16<T>, "unpack takes bf16 or fp16");
  if constexpr (kIsBf16<T>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  else return __half22float2(reinterpret_cast<const __half2&>(pair));
}

// Eight values fill one 16-byte access.
template <class T>
__device__ inline void unpack8(const uint4& from, float (&to)[8]) {
  const uint32_t pairs[4] = {from.x, from.y, from.z, from.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(pairs[i]);
    to[2 * i] = pair.x;
    to[2 * i + 1] = pair.y;
  }
}

template <class T>
__device__ inline uint4 pack8(const float (&x)[8]) {
  return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
}

// Rounds four products to INT8. Adding 1.5 * 2^23 leaves each in its low byte, which is faster than a conversion.
__device__ inline uint32_t pack_int8(const float* x, float factor) {
  const auto rounded = [&](int i) { return __float_as_uint(fmaf(x[i], factor, 0x1.8p23f)); };
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
}

__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A base-2 weight is fastest as exp2(fmaf(score, scale, -shift)), where shift is the rounded product of the largest
// score and the scale. That rounding stays in the exponent: it is harmless below this, and hundreds at a score of 1e10.
constexpr float kMaxFusedShift = 4096;
