// Holds a decode block's queries in a warp's mma operands, in the type that the cache is multiplied in.
#pragma once
#include "fp8.cuh"
#include "loads.cuh"
#include "mma.cuh"
#include "params.cuh"

// A warp's channels of rows g and g + 8, and which of the new tokens each belongs to.
template <class T, class C, int kWidth>
struct Queries {
  static constexpr bool kIsConverted = !std::is_same_v<T, Operand<C>>;

  Chunk chunks[2][kWidth / 32];
  int tokens[2];
  float units[2] = {};  // what 1 stands for in a converted row

  __device__ Queries(const Params& p, const Block& block, int first_channel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(8 * half + int(threadIdx.x % 32 / 4), block.rows - 1);  // spare rows repeat the last
      const Block::Query query = block.query(p, row);
      const T* from = static_cast<const T*>(p.q) + p.q_strides.of(block.batch, query.token, query.head) + first_channel;
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) chunks[half][i].load(from + 32 * i + 8 * quad_lane());
      tokens[half] = query.token;
    }
  }

  // Apart from the loads, or ptxas would wait for these before it asks for the first keys. With 8 rows or fewer,
  // nothing reads the scores of the second half.
  __device__ void convert(int rows) {
    if (kIsConverted) units[0] = to_fp16(chunks[0]);
    if (kIsConverted && rows > 8) units[1] = to_fp16(chunks[1]);
  }

  // From bf16, times the power of two that puts the row's largest at the top of fp16's range. Returns its inverse.
  static __device__ float to_fp16(Chunk (&row)[kWidth / 32]) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i)
      asm("{.reg .b32 a; abs.bf16x2 a, %1; max.bf16x2 %0, %0, a;}" : "+r"(largest) : "r"(row[i / 4].at[i % 4]));
    const float most = quad_max(fmaxf(unpack<bf16>(largest).x, unpack<bf16>(largest).y));
    const int exponent = max((__float_as_int(most) >> 23) - 15, 1);  // with its bias
    const float factor = __int_as_float(254 - exponent << 23);
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float2 pair = unpack<bf16>(row[i / 4].at[i % 4]);
      row[i / 4].at[i % 4] = pack<fp16>(pair.x * factor, pair.y * factor);
    }
    return __int_as_float(exponent << 23);
  }

  template <class Keys>
  __device__ void multiply(float (&scores)[2][4], const Keys& keys) const {
    float products[2][4] = {};
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      const uint32_t *upper = chunks[0][step / 2].at + step % 2 * 2, *lower = chunks[1][step / 2].at + step % 2 * 2;
      const uint32_t a[4] = {upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t b[2];
        keys.operand(b, half, step);
        mma<Operand<C>>(products[half], a, b);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[i / 4][i % 4] = products[i % 4 / 2][i / 4 * 2 + i % 2];
      if constexpr (kIsConverted) scores[i / 4][i % 4] *= units[i / 4];
    }
  }
};
