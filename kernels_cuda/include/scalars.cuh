// Reads a small tensor in the dtype that it came in, since a conversion would be one more launch.
#pragma once
#include "loads.cuh"
#include "numbers.cuh"

// The stride, in elements, and the dtype of a vector. Its pointer is a parameter of its own.
struct Scalars {
  enum Type { kInt32, kInt64, kFp32, kBf16, kFp16, kFp64 };

  int64_t stride;
  Type type;

  // An int64 saturates, so a value that does not fit in an int still fails every range check.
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

// An element of an int32 or int64 tensor. Loading it takes no branch, so several loads can be in flight at once.
struct Index {
  const int* words;
  int is_int64;
  int low = 0, high = 0;

  Index() = default;

  __device__ Index(const void* data, const Scalars& layout, int64_t index) : is_int64(layout.type == Scalars::kInt64) {
    words = static_cast<const int*>(data) + index * (layout.stride * (1 + is_int64));
  }

  __device__ void load(bool predicate = true, int64_t offset = 0) {
    const int* from = words + offset * (1 + is_int64);
    ld_global_if(predicate, low, from);
    ld_global_if(predicate & is_int64, high, from + 1);
  }

  __device__ int64_t value() const { return uint64_t(is_int64 ? high : low >> 31) << 32 | uint32_t(low); }
};
