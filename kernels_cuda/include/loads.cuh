// Loads from global memory that C++ cannot express, and hints to L2.
#pragma once
#include <cstdint>

// N 32-bit words that one vector load fills. The load makes L2 fetch their whole 128-byte line.
template <int N>
struct Words {
  static_assert(N == 1 || N == 2 || N == 4, "a load is 4, 8 or 16 bytes wide");

  uint32_t at[N];

  __device__ void ld_global(const void* from) {
#define TW_LOAD(shape, ...) asm volatile("ld.global.L2::128B" shape : __VA_ARGS__ : "l"(from))
    if constexpr (N == 1) TW_LOAD(".u32 %0, [%1];", "=r"(at[0]));
    if constexpr (N == 2) TW_LOAD(".v2.u32 {%0,%1}, [%2];", "=r"(at[0]), "=r"(at[1]));
    if constexpr (N == 4) TW_LOAD(".v4.u32 {%0,%1,%2,%3}, [%4];", "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3]));
#undef TW_LOAD
  }

  // This load bypasses L1, and gives L2 an eviction policy from `createpolicy`.
  __device__ void ld_global_no_allocate(const void* from, uint64_t policy) {
    static_assert(N == 4, "only the 16-byte form is written");
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                 : "l"(from), "l"(policy));
  }
};

// A chunk is 16 bytes: eight 16-bit values.
using Chunk = Words<4>;

// A predicated load, which takes no branch. `to` keeps its value if `predicate` is false.
__device__ inline void ld_global_if(bool predicate, int& to, const int* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
               : "+r"(to)
               : "l"(from), "r"(int(predicate)));
}

// Returns the L2 policy evict_normal if `is_kept`, and evict_first if not. A whole warp must make the same choice.
__device__ inline uint64_t createpolicy(bool is_kept) {
  uint64_t evict_normal, evict_first;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(evict_normal));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  return is_kept ? evict_normal : evict_first;
}

__device__ inline void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
