// Loads for the drafting kernels, which ask for all that they can before they wait for any of it.
#pragma once
#include "short_kernels.cuh"

// Raises a profiler's event, which does nothing else, but ptxas moves no instruction across it. Left alone, ptxas
// waits for one load before it has asked for the next, and each such wait is a round trip to L2.
__device__ inline void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

__device__ inline void load_if(bool is_wanted, int& to, const int* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
               : "+r"(to)
               : "l"(from), "r"(int(is_wanted)));
}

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

// Eight 16-bit values that this block reads once.
struct Chunk {
  uint32_t at[4];

  __device__ void load(const void* from) {
    asm volatile("ld.global.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                 : "l"(from));
  }

  __device__ void load(const void* from, uint64_t policy) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                 : "l"(from), "l"(policy));
  }
};

// Whether L2 should keep what is read as it usually does, or give it up first. The same for a whole warp.
__device__ inline uint64_t cache_policy(bool is_kept) {
  uint64_t kept, passing;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(kept));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(passing));
  return is_kept ? kept : passing;
}

// L2 is coherent, so this may come before `follow_previous_kernel`.
__device__ inline void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
