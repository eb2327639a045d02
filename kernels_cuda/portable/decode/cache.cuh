// Reads 16 keys of a KV cache straight into a warp's mma operands. A hidden key is never read, and counts as zeros.
//
// A matmul does not care in which order its inner axis runs, so channels and keys are dealt to lanes in whatever
// order makes loads wide. With g = lane / 4 and p = lane % 4, a lane's scores are those of keys 4p to 4p + 3.
#pragma once
#include "fp8.cuh"
#include "loads.cuh"
#include "params.cuh"

// What is read in place of a hidden key. A load under a predicate would not do: ptxas sends it through spare
// registers, and waits for it before it asks for the next.
__device__ const uint4 kZeros[16] = {};

template <class C>
__device__ inline const C* or_zeros(bool is_wanted, const C* row) {
  return is_wanted ? row : reinterpret_cast<const C*>(kZeros);
}

// The index-th pair of C values, as 16-bit ones.
template <class C, int N>
__device__ inline uint32_t pair_of(const Words<N>& words, int index) {
  if constexpr (sizeof(C) == 2) return words.at[index];
  else return widen(words.at[index / 2], index % 2);
}

// Where the keys of one step lie. Lane i knows of key i % 16.
struct Spots {
  int64_t k, v;
  uint32_t present, poisoned;  // a bit for each key. A poisoned one has a page out of range.

  __device__ Spots(const Params& p, const Block& block, int first) {
    int key = first + threadIdx.x % kStep, page = block.batch, slot = key;
    const bool is_seen = key >= block.first_key && key < block.to;
    bool is_bad = false;
    if (p.pages) {
      slot = p.page_size.peel(key);
      page = is_seen ? p.page_type.integer(p.pages, key, block.batch * p.pages_row) : 0;
      is_bad = is_seen && uint32_t(page) >= p.page_count;
    }
    k = p.k_strides.of(page, slot, block.kv_head), v = p.v_strides.of(page, slot, block.kv_head);
    present = __ballot_sync(kAllLanes, is_seen && !is_bad), poisoned = __ballot_sync(kAllLanes, is_bad);
  }
};

// kWidth channels of the keys, as right operands. A lane holds channels 32i + 8p to 32i + 8p + 7.
template <class C, int kWidth>
struct Keys {
  Words<2 * sizeof(C)> chunks[2][kWidth / 32];

  __device__ void load(const C* channels, const Spots& spots) {
    const int g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = g / 2 * 4 + 2 * half + g % 2;
      const C* row = channels + __shfl_sync(kAllLanes, spots.k, key) + threadIdx.x % 4 * 8;
      row = or_zeros(spots.present >> key & 1, row);
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) chunks[half][i].load(row + 32 * i);
    }
  }

  __device__ void operand(uint32_t (&b)[2], int half, int step) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) b[i] = pair_of<C>(chunks[half][step / 2], step % 2 * 2 + i);
  }
};

// kWidth channels of the values, as left operands whose rows are channels. In tile t, a lane holds the pair of
// channels from 64 (t / 4) + 8g + 2 (t % 4).
template <class C, int kWidth, bool kTransposed>
struct Values {
  Words<2 * sizeof(C)> chunks[4][kWidth / 64];

  __device__ void load(const C* values, int first_channel, int64_t, const Spots& spots) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = threadIdx.x % 4 * 4 + i;
      const C* row = values + __shfl_sync(kAllLanes, spots.v, key) + first_channel + threadIdx.x % 32 / 4 * 8;
      row = or_zeros(spots.present >> key & 1, row);
#pragma unroll
      for (int j = 0; j < kWidth / 64; ++j) chunks[i][j].load(row + 64 * j);
    }
  }

  __device__ void operand(uint32_t (&a)[4], int tile) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t even = chunks[i][tile / 4].at[tile % 4 * sizeof(C) / 2];
      const uint32_t odd = chunks[i + 1][tile / 4].at[tile % 4 * sizeof(C) / 2];
      if constexpr (sizeof(C) == 2) {
        a[i] = __byte_perm(even, odd, 0x5410), a[i + 1] = __byte_perm(even, odd, 0x7632);
      } else {
        a[i] = widen(__byte_perm(even, odd, tile % 2 ? 0x62 : 0x40), false);
        a[i + 1] = widen(__byte_perm(even, odd, tile % 2 ? 0x73 : 0x51), false);
      }
    }
  }
};

// Transposed, a lane's four keys are one aligned load. They share a page, and the hidden ones are cleared afterwards.
template <class C, int kWidth>
struct Values<C, kWidth, true> {
  Words<sizeof(C)> chunks[kWidth / 8];
  uint32_t present;

  __device__ void load(const C* values, int first_channel, int64_t stride, const Spots& spots) {
    const int first = threadIdx.x % 4 * 4;
    present = spots.present >> first & 15;
    const int known = max(__ffs(present) - 1, 0);  // only a present key has looked up its page
    const C* row = values + __shfl_sync(kAllLanes, spots.v, first + known) - known;
    row = or_zeros(present, row + (first_channel + threadIdx.x % 32 / 4 * 8) * stride);
    if (!present) stride = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) chunks[i].load(row + (i / 8 * 64 + i % 8) * stride);
  }

  __device__ void operand(uint32_t (&a)[4], int tile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t kept = (present >> i / 2 * 2 & 1) * 0xffff | (present >> i / 2 * 2 & 2) / 2 * 0xffff0000;
      a[i] = pair_of<C>(chunks[2 * tile + i % 2], i / 2) & kept;
    }
  }
};
