// For kernels that last microseconds: one launch must do everything, and start as early as it can.
// runtime/replay.py is the host's side.
#pragma once
#include "numbers.cuh"

// Call it before any access to global memory. From sm90 on, this kernel's launch overlaps the end of the one before.
__device__ inline void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Division of numbers below 2^31 by a multiplication.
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

// How to read a small tensor in the dtype that it came in, since a conversion would be one more launch.
struct Scalars {
  enum Type { kInt32, kInt64, kFp32, kBf16, kFp16, kFp64 };

  int64_t stride;
  Type type;

  // A value that does not fit in an int stays out of any range.
  __device__ int integer(const void* data, int64_t index, int64_t offset = 0) const {
    index = index * stride + offset;
    if (type == kInt32) return static_cast<const int*>(data)[index];
    return max(min(static_cast<const long long*>(data)[index], 0x7fffffffll), -0x7fffffffll);
  }

  __device__ float real(const void* data, int64_t index) const {
    index *= stride;
    if (type == kFp32) return static_cast<const float*>(data)[index];
    if (type == kFp64) return static_cast<const double*>(data)[index];
    return type == kBf16 ? float(static_cast<const bf16*>(data)[index]) : float(static_cast<const fp16*>(data)[index]);
  }
};

// Of a [batch, seq, heads, dim] tensor, in elements.
struct Strides {
  int64_t batch, token, head;

  __device__ int64_t of(int b, int t, int h) const { return b * batch + t * token + h * head; }
};
