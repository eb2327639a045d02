// Loads from global memory that C++ cannot express, and hints to L2.
#pragma once
#include <cstdint>

// N words in one load, which has L2 fetch their whole 128-byte line.
template <int N>
struct Words {
  uint32_t at[N];

  __device__ void load(const void* from) {
#define TW_LOAD(shape, ...) asm volatile("ld.global.L2::128B" shape : __VA_ARGS__ : "l"(from))
    if constexpr (N == 1) TW_LOAD(".u32 %0, [%1];", "=r"(at[0]));
    if constexpr (N == 2) TW_LOAD(".v2.u32 {%0,%1}, [%2];", "=r"(at[0]), "=r"(at[1]));
    if constexpr (N == 4) TW_LOAD(".v4.u32 {%0,%1,%2,%3}, [%4];", "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3]));
#undef TW_LOAD
  }

  // Past L1, and under a `cache_policy`.
  __device__ void load(const void* from, uint64_t policy) {
    static_assert(N == 4);
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                 : "l"(from), "l"(policy));
  }
};

// Eight 16-bit values.
using Chunk = Words<4>;

__device__ inline void load_if(bool is_wanted, int& to, const int* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
               : "+r"(to)
               : "l"(from), "r"(int(is_wanted)));
}

// Whether L2 should keep what is read as it usually does, or give it up first. The same for a whole warp.
__device__ inline uint64_t cache_policy(bool is_kept) {
  uint64_t kept, passing;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(kept));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(passing));
  return is_kept ? kept : passing;
}

__device__ inline void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
