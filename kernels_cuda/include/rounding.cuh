// Rounding to the small float formats, on chips that have no instruction for it.
#pragma once

// Rounds `x` ≥ 0 to nearest even in a format with kBits of mantissa. The fp32 adder does the rounding.
template <int kBits>
__device__ inline float round_to(float x, float smallest_normal, float largest) {
  x = fminf(x, largest);
  const float magic = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7f800000), smallest_normal) * (1 << (23 - kBits));
  return __fsub_rn(__fadd_rn(x, magic), magic);
}
