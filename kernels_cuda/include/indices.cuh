// Turns a flat index into coordinates.
#pragma once
#include <cstdint>

__device__ inline int ceil_div(int length, int step) { return (length + step - 1) / step; }

// A divmod: returns the coordinate on the innermost axis, which has `length`, and leaves the quotient in `index`.
__device__ inline int peel(int64_t& index, int length) {
  const int64_t outer = index / length;
  const int inner = index - outer * length;
  index = outer;
  return inner;
}

// A fast divmod for numbers below 2^31. It divides by `value` with a multiplication and a shift that the host prepares.
struct Divisor {
  uint32_t value, factor, shift;

  __device__ int divide(int x) const { return uint64_t(uint32_t(x)) * factor >> shift; }

  // Returns the remainder, and leaves the quotient in `index`.
  __device__ int peel(int& index) const {
    const int outer = divide(index);
    const int inner = index - outer * value;
    index = outer;
    return inner;
  }
};
