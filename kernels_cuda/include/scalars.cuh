// Reads a small tensor in the dtype that it came in, since a conversion would be one more launch.
#pragma once
#include "loads.cuh"
#include "numbers.cuh"

// Mirrors `Scalars` in runtime/replay.py.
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

// An int32 or int64 element. Reading it takes no branch, so several can be under way at once.
struct Index {
  const int* words;
  int is_wide, low = 0, high = 0;

  Index() = default;

  __device__ Index(const void* data, const Scalars& how, int64_t index) : is_wide(how.type == Scalars::kInt64) {
    words = static_cast<const int*>(data) + index * (how.stride * (1 + is_wide));
  }

  __device__ void load(bool is_wanted = true, int64_t offset = 0) {
    const int* from = words + offset * (1 + is_wide);
    load_if(is_wanted, low, from), load_if(is_wanted & is_wide, high, from + 1);
  }

  __device__ int64_t value() const { return uint64_t(is_wide ? high : low >> 31) << 32 | uint32_t(low); }
};
