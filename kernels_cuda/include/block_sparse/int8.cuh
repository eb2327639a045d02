// What the pack pass and the 8-bit attention kernels agree on: the packed keys and values, and how rows become INT8.
#pragma once
#include "fragments.cuh"

// 8 rows of 16 bytes: the unit in which both wgmma and ldmatrix read shared memory without bank conflicts. Lane i of
// an mma's B operand holds word i.
struct alignas(128) CoreMatrix {
  uint32_t words[32];
};

// The keys and values of one group, which are the same bytes in global and in shared memory. A step is one such group,
// or any four quarters.
template <int D>
struct PackedGroup {
  static constexpr int kHeadDim = D;

  // One quarter's keys. A row is a key, with its channels in the order of `quantize_rows`.
  struct Keys {
    CoreMatrix halves[2][D / 16];
  };

  // One quarter's values. A row is a channel, with the keys in the order in which a quad holds their weights:
  // 0, 1, 8, 9, 2, 3, 10, 11, …
  //
  // The even rows of `tail` are ones, so weights · v also gives row_sum, from the weights as they were rounded.
  // Each word of row 1 is the keys' scale, or NaN if there is no key, and the other odd rows are NaN: see `key_scales`.
  //
  // No kernel masks a single key. One that does not exist has zeros for its value and for its ones, and repeats
  // another key of the quarter, so that it raises no maximum.
  //
  // A summary's value is a mean, and so can be too small for INT8. It is then multiplied by a whole number, its boost,
  // and so are its ones. The kernel divides its weight by the same.
  struct Values {
    CoreMatrix channels[D / 8], tail;
  };

  Keys keys[4];
  Values values[4];

  // Returns the offset of the row that this lane gives `ldmatrix`, so that every lane gets all four quarters' scales.
  // A quarter is masked by reading NaN in their place: its eight lanes add kToMasked.
  static __device__ uint32_t key_scales() {
    return sizeof(keys) + lane_index() / 8 * sizeof(Values) + sizeof(Values::channels) + 16;
  }
  static constexpr uint32_t kToMasked = 32;
};

// The mean that the pack pass subtracted from a head's keys, and the scales by which it divided the values.
template <int D>
struct alignas(16) PackedChannels {
  float key_means[D], value_scales[D];
  float poison;  // NaN if any key is not finite, and otherwise 0
};

// The least scale of q or k. It spares a row of zeros a division by zero, and the product of two is not zero.
constexpr float kLeastScale = 0x1p-60f;

// Unlike fmaxf, this keeps a NaN. No INT8 can hold one, so a NaN in q, k or v reaches the output through its scale.
__device__ inline float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Returns the maximum over the lanes whose indices differ only in the bits from kFirst up to kEnd.
// Both are powers of two.
template <int kFirst, int kEnd>
__device__ inline float lanes_max_nan(float x) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2) x = max_nan(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

// A lane's share of a warp's 16 rows in fp32, laid out as by `load_chunks`.
template <int D>
struct Fp32Rows {
  float chunks[D / 16][8];

  template <class T>
  __device__ void load(const Rows& x, const RowPair& at) {
    uint4 loaded[D / 16];
    load_chunks(loaded, x, at);
#pragma unroll
    for (int i = 0; i < D / 16; ++i) unpack8<T>(loaded[i], chunks[i]);
  }

  // Returns this lane's largest magnitude in one of its two rows.
  __device__ float amax(int row) const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < D / 4; ++i) result = max_nan(result, fabsf(chunks[i / 8 * 2 + row][i % 8]));
    return result;
  }

  // Calls `use(x, row, channel)` for each of this lane's numbers.
  template <class Use>
  __device__ void for_each(Use use) {
#pragma unroll
    for (int i = 0; i < D / 2; ++i) use(chunks[i / 8][i % 8], i / 8 % 2, i / 16 * 32 + quad_lane() * 8 + i % 8);
  }

  // Rounds each row, times its factor, into an INT8 A operand. The channels stay in the order in which they were
  // loaded, which saves the shuffles. That is harmless, since queries and keys have the same order.
  __device__ void quantize_rows(uint32_t (&words)[D / 8], const float (&factors)[2]) const {
#pragma unroll
    for (int i = 0; i < D / 8; ++i) words[i] = pack_int8(chunks[i / 4 * 2 + i % 2] + i / 2 % 2 * 4, factors[i % 2]);
  }
};
