// Moves a warp's 16 rows between global memory and the tensor cores' accumulator layout, 16 bytes to an access.
//
// wgmma and mma.sync agree on that layout. A lane's element i is row lane / 4 + 8 * (i / 2 % 2) and column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2. Packed in pairs, that is also the layout of an A operand in registers.
#pragma once
#include "numbers.cuh"
#include "rows.cuh"
#include "warps.cuh"

// The two rows that a lane shares with the rest of its quad. A token of -1 reads as zeros and is not written.
struct RowPair {
  int batch, head, tokens[2];
};

// threadIdx.x. A kernel that is short of registers reads it again, or the compiler would keep what follows from it all
// through the main loop. Hopper's kernels have room for that, and measure faster with it.
__device__ inline uint32_t fresh_thread() {
#ifdef TW_SHORT_OF_REGISTERS
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
#else
  return threadIdx.x;
#endif
}

// Within a quad, word j of lane i trades places with word i of lane j.
__device__ inline uint4 quad_transpose(uint4 x, uint32_t thread) {
  const auto trade = [&](uint32_t& low, uint32_t& high, int distance) {
    const bool is_upper = thread & distance;
    const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  };
  trade(x.x, x.y, 1);
  trade(x.z, x.w, 1);
  trade(x.x, x.z, 2);
  trade(x.y, x.w, 2);
  return x;
}

// These stores are predicated: after a divergent branch ptxas stops using uniform registers, in the main loop too.
__device__ inline void st_global_if(bool wanted, float* to, float x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int(wanted)), "l"(to), "f"(x));
}
__device__ inline void st_global_if(bool wanted, float2* to, float2 x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2,%3};}"
               ::"r"(int(wanted)), "l"(to), "f"(x.x), "f"(x.y));
}
__device__ inline void st_global_if(bool wanted, uint4* to, uint4 x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.u32 [%1], {%2,%3,%4,%5};}"
               ::"r"(int(wanted)), "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

// Returns the first `Vector` that this lane accesses in one of its rows. For a token of -1 it points into token 0.
template <class Vector, class T>
__device__ inline Vector* row_start(const Rows& x, const RowPair& at, int row) {
  return reinterpret_cast<Vector*>(x.at<T>(at.batch, max(at.tokens[row], 0), at.head)) + fresh_thread() % 4;
}

// Loads a chunk of a token's row, or zeros for a token of -1. Each chunk is read once, so the load bypasses L1 and
// leaves it to the index tables.
__device__ inline uint4 ld_global_or_zeros(const uint4* from, int token) {
  uint4 to = {};
  asm("{.reg .pred p; setp.ge.s32 p, %5, 0; @p ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];}"
      : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
      : "l"(from), "r"(token));
  return to;
}

// Loads 16-bit rows as they lie in memory: entry i is the 16-byte chunk 4 * (i / 2) + quad_lane() of row i % 2.
template <int N>
__device__ inline void load_chunks(uint4 (&chunks)[N], const Rows& x, const RowPair& at) {
  const uint4* rows[2] = {row_start<uint4, uint16_t>(x, at, 0), row_start<uint4, uint16_t>(x, at, 1)};
#pragma unroll
  for (int i = 0; i < N; ++i) chunks[i] = ld_global_or_zeros(rows[i % 2] + i / 2 * 4, at.tokens[i % 2]);
}

// Turns what `load_chunks` gave into an A operand.
template <int N>
__device__ inline void fragment_of_chunks(uint32_t (&pairs)[N], const uint4 (&chunks)[N / 4]) {
  const uint32_t thread = fresh_thread();
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const uint4 words = quad_transpose(chunks[i], thread);
    uint32_t* to = pairs + i / 2 * 8 + i % 2;
    to[0] = words.x;
    to[2] = words.y;
    to[4] = words.z;
    to[6] = words.w;
  }
}

// Loads 16-bit rows as an A operand.
template <int N>
__device__ inline void load_fragment(uint32_t (&pairs)[N], const Rows& x, const RowPair& at) {
  uint4 chunks[N / 4];
  load_chunks(chunks, x, at);
  fragment_of_chunks(pairs, chunks);
}

// Rounds an accumulator to T, which makes it the A operand of the next matmul.
template <class T, int N>
__device__ inline void pack_fragment(uint32_t (&pairs)[N], const float (&acc)[2 * N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pairs[i] = pack<T>(acc[2 * i], acc[2 * i + 1]);
}

template <class T, int N>
__device__ inline void store_fragment(const Rows& x, const RowPair& at, const float (&acc)[N]) {
  uint4* rows[2] = {row_start<uint4, T>(x, at, 0), row_start<uint4, T>(x, at, 1)};
  const uint32_t thread = fresh_thread();
#pragma unroll
  for (int i = 0; i < N / 8; ++i) {
    const float* from = acc + i / 2 * 16 + i % 2 * 2;
    const uint4 chunk = quad_transpose({pack<T>(from[0], from[1]), pack<T>(from[4], from[5]),
                                        pack<T>(from[8], from[9]), pack<T>(from[12], from[13])}, thread);
    st_global_if(at.tokens[i % 2] >= 0, rows[i % 2] + i / 2 * 4, chunk);
  }
}

template <int N>
__device__ inline void store_fragment_fp32(const Rows& x, const RowPair& at, const float (&acc)[N]) {
  float2* rows[2] = {row_start<float2, float>(x, at, 0), row_start<float2, float>(x, at, 1)};
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    st_global_if(at.tokens[i % 2] >= 0, rows[i % 2] + i / 2 * 4, {acc[2 * i], acc[2 * i + 1]});
}
