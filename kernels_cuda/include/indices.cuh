// From a flat index to its coordinates.
#pragma once
#include <cstdint>

__device__ inline int ceil_div(int length, int step) { return (length + step - 1) / step; }

// Takes the innermost coordinate, whose axis has `length`, off a flat index.
__device__ inline int peel(int64_t& index, int length) {
  const int64_t outer = index / length;
  const int inner = index - outer * length;
  index = outer;
  return inner;
}

// Division of numbers below 2^31 by a multiplication. Mirrors `Divisor` in runtime/replay.py.
struct Divisor {
  uint32_t value, factor, shift;

  __device__ int divide(int x) const { return uint64_t(uint32_t(x)) * factor >> shift; }

  // Takes the innermost coordinate off a flat index.
  __device__ int peel(int& index) const {
    const int outer = divide(index), inner = index - outer * value;
    index = outer;
    return inner;
  }
};
