// Moves a warp's 16 rows between global memory and the register layout of wgmma.cuh, 16 bytes to an access.
#pragma once
#include "rows.cuh"
#include "wgmma.cuh"

// The two rows that a lane shares with the rest of its quad. A token of -1 reads as zeros and is not written.
struct RowPair {
  int batch, head, tokens[2];
};

__device__ inline int quad_lane() { return threadIdx.x % 4; }

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// Word j of lane i trades places with word i of lane j.
__device__ inline uint4 quad_transpose(uint4 x) {
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool is_upper = threadIdx.x & distance;
    const uint32_t got = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
    low = is_upper ? got : low, high = is_upper ? high : got;
  };
  trade(x.x, x.y, 1), trade(x.z, x.w, 1), trade(x.x, x.z, 2), trade(x.y, x.w, 2);
  return x;
}

// Chunk 4 * index + quad_lane() of a row. Each is read once, so it leaves L1 to the index tables.
__device__ inline uint4 load_chunk(const Rows& x, const RowPair& at, int row, int index) {
  uint4 chunk = {};
  if (at.tokens[row] >= 0)
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
        : "l"(x.at<uint16_t>(at.batch, at.tokens[row], at.head) + 32 * index + 8 * quad_lane()));
  return chunk;
}

template <int N>
__device__ inline void load_fragment(uint32_t (&pairs)[N], const Rows& x, const RowPair& at) {
  uint4 chunks[N / 4];
#pragma unroll
  for (int i = 0; i < N / 4; ++i) chunks[i] = load_chunk(x, at, i % 2, i / 2);
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const uint4 words = quad_transpose(chunks[i]);
    uint32_t* to = pairs + i / 2 * 8 + i % 2;
    to[0] = words.x, to[2] = words.y, to[4] = words.z, to[6] = words.w;
  }
}

// Copies the rows to shared memory, for use as a left operand.
template <int D>
__device__ inline void load_tile(Tile<D>& tile, const Rows& x, const RowPair& at) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  uint4 chunks[D / 16];
#pragma unroll
  for (int i = 0; i < D / 16; ++i) chunks[i] = load_chunk(x, at, i % 2, i / 2);
#pragma unroll
  for (int i = 0; i < D / 16; ++i) tile.chunk(row + i % 2 * 8, i / 2 * 4 + quad_lane()) = chunks[i];
}

template <class T, int N>
__device__ inline void pack_fragment(uint32_t (&pairs)[N], const float (&values)[2 * N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pairs[i] = pack<T>(values[2 * i], values[2 * i + 1]);
}

template <class T, int N>
__device__ inline void store_fragment(const Rows& x, const RowPair& at, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 8; ++i) {
    const float* from = values + i / 2 * 16 + i % 2 * 2;
    const uint4 chunk = quad_transpose({pack<T>(from[0], from[1]), pack<T>(from[4], from[5]),
                                        pack<T>(from[8], from[9]), pack<T>(from[12], from[13])});
    const int token = at.tokens[i % 2];
    if (token >= 0) reinterpret_cast<uint4*>(x.at<T>(at.batch, token, at.head))[i / 2 * 4 + quad_lane()] = chunk;
  }
}

template <int N>
__device__ inline void store_fragment_fp32(const Rows& x, const RowPair& at, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const int token = at.tokens[i % 2];
    if (token >= 0)
      reinterpret_cast<float2*>(x.at<float>(at.batch, token, at.head))[i / 2 * 4 + quad_lane()] = {values[2 * i],
                                                                                                 values[2 * i + 1]};
  }
}
