// Loads decode's Q, K and V from global memory straight into a warp's mma fragments. T is the type of the queries, and
// C that of the cache. A masked key is never read, and counts as zeros. So do the channels past the end of a head:
// `width` is how many a warp really has.
//
// A matmul does not care in which order its inner axis runs, so channels and keys are dealt to lanes in whatever order
// makes loads wide. With g = lane / 4 and p = lane % 4, a lane has the scores of keys 4p to 4p + 3 in rows g and g + 8.
#pragma once
#include <type_traits>

#include "append.cuh"
#include "fp8.cuh"
#include "loads.cuh"
#include "mma.cuh"
#include "params.cuh"

// Returns the index-th pair of C values in `words`, as a pair of MmaType<C>.
template <class C, int N>
__device__ inline uint32_t pair_of(const Words<N>& words, int index) {
  if constexpr (kIsFp8<C>) return cvt_f16x2_e4m3x2(words.at[index / 2], index % 2);
  else return words.at[index];
}

// This is read in place of a masked key. A predicated load would not do: ptxas sends it through spare registers, and
// waits for it before it issues the next.
__device__ const uint4 kZeros[16] = {};

template <class C>
__device__ inline const C* or_zeros(bool is_valid, const C* row) {
  return is_valid ? row : reinterpret_cast<const C*>(kZeros);
}

// Where the 16 keys of one step lie, counted from the start of the cache. Lane i holds the offsets of key i % 16.
template <class C, bool kTransposed>
struct KvOffsets {
  int64_t k, v;
  uint32_t valid;     // a bit for each key that is to be read
  uint32_t poisoned;  // a bit for each key whose page is out of range

  __device__ KvOffsets(const Params& p, const WorkTile& work, int first_key) {
    const int key = first_key + threadIdx.x % kStep;
    const bool is_in_range = key >= work.first_key && key < work.end;
    const WorkTile::Place place = work.place(p, key, is_in_range);
    k = place.k;
    v = place.v;
    // A new token is not in the cache yet, so its offsets lead from the cache to `k_new` and `v_new`.
    if (kReadsNewTokens<C, kTransposed> && p.k_new && key >= work.first_new) {
      const auto from_cache = [](const void* x, const void* cache) { return (const C*)x - (const C*)cache; };
      k = from_cache(p.k_new, p.k) + p.k_new_strides.of(work.batch, key - work.first_new, work.kv_head);
      v = from_cache(p.v_new, p.v) + p.v_new_strides.of(work.batch, key - work.first_new, work.kv_head);
    }
    valid = __ballot_sync(kAllLanes, is_in_range && !place.has_bad_page);
    poisoned = __ballot_sync(kAllLanes, place.has_bad_page);
  }
};

// kWidth channels of 16 keys, as the B operands of two mma tiles. A lane holds channels 32i + 8p to 32i + 8p + 7.
template <class C, int kWidth>
struct Keys {
  Words<2 * sizeof(C)> chunks[2][kWidth / 32];

  template <class Offsets>
  __device__ void load(const C* channels, int width, const Offsets& offsets) {
    const int g = threadIdx.x % kLanes / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = g / 2 * 4 + 2 * half + g % 2;
      const C* row = channels + __shfl_sync(kAllLanes, offsets.k, key) + threadIdx.x % 4 * 8;
      row = or_zeros(offsets.valid >> key & 1, row);
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i)
        chunks[half][i].ld_global(or_zeros(32 * i + 8 * quad_lane() < width, row) + 32 * i);
    }
  }

  __device__ void fragment(uint32_t (&b)[2], int half, int k_step) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) b[i] = pair_of<C>(chunks[half][k_step / 2], k_step % 2 * 2 + i);
  }
};

// kWidth channels of 16 values, as A operands whose rows are channels. In mma tile t, a lane holds the pair of channels
// from 64 (t / 4) + 8g + 2 (t % 4).
template <class C, int kWidth, bool kTransposed>
struct Values {
  Words<2 * sizeof(C)> chunks[4][kWidth / 64];

  __device__ void load(const C* values, int first_channel, int width, int64_t, const KvOffsets<C, false>& offsets) {
    const int channel = threadIdx.x % kLanes / 4 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = threadIdx.x % 4 * 4 + i;
      const C* row = values + __shfl_sync(kAllLanes, offsets.v, key) + first_channel + channel;
      row = or_zeros(offsets.valid >> key & 1, row);
#pragma unroll
      for (int j = 0; j < kWidth / 64; ++j) chunks[i][j].ld_global(or_zeros(64 * j + channel < width, row) + 64 * j);
    }
  }

  // Starts the values on their way into L2. Each half of the warp takes 64 channels.
  static __device__ void prefetch(const C* channels, int width, const KvOffsets<C, false>& offsets) {
    const int channel = lane_index() / kStep * 64;
    if (offsets.valid >> lane_index() & 1 && channel < width) prefetch_line(channels + offsets.v + channel);
  }

  // A register of the fragment holds one channel of two keys, so the words of two keys are interleaved.
  __device__ void fragment(uint32_t (&a)[4], int tile) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t even = chunks[i][tile / 4].at[tile % 4 * sizeof(C) / 2];
      const uint32_t odd = chunks[i + 1][tile / 4].at[tile % 4 * sizeof(C) / 2];
      if constexpr (kIsFp8<C>) {
        a[i] = cvt_f16x2_e4m3x2(__byte_perm(even, odd, tile % 2 ? 0x62 : 0x40), false);
        a[i + 1] = cvt_f16x2_e4m3x2(__byte_perm(even, odd, tile % 2 ? 0x73 : 0x51), false);
      } else {
        a[i] = __byte_perm(even, odd, 0x5410);
        a[i + 1] = __byte_perm(even, odd, 0x7632);
      }
    }
  }
};

// In a transposed cache, a lane's four keys are one aligned load. They share a page, and the masked ones are cleared
// after the load.
template <class C, int kWidth>
struct Values<C, kWidth, true> {
  Words<sizeof(C)> chunks[kWidth / 8];
  uint32_t valid;  // a bit for each of this lane's four keys

  __device__ void load(const C* values, int first_channel, int width, int64_t channel_stride,
                       const KvOffsets<C, true>& offsets) {
    const int channel = threadIdx.x % kLanes / 4 * 8;
    const int first_key = threadIdx.x % 4 * 4;
    valid = offsets.valid >> first_key & 15;
    const int first_valid = max(__ffs(valid) - 1, 0);  // only a valid key has looked up its page
    const C* row = values + __shfl_sync(kAllLanes, offsets.v, first_key + first_valid) - first_valid;
    row = or_zeros(valid, row + (first_channel + channel) * channel_stride);
    if (!valid) channel_stride = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i)
      chunks[i].ld_global(or_zeros(i / 8 * 64 + channel < width, row + (i / 8 * 64 + i % 8) * channel_stride));
  }

  __device__ void fragment(uint32_t (&a)[4], int tile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t mask = (valid >> i / 2 * 2 & 1) * 0xffff | (valid >> i / 2 * 2 & 2) / 2 * 0xffff0000;
      a[i] = pair_of<C>(chunks[2 * tile + i % 2], i / 2) & mask;
    }
  }
};

// kWidth channels of rows g and g + 8, as A operands in the type that the cache is multiplied in.
template <class T, class C, int kWidth>
struct Queries {
  static constexpr bool kIsConverted = !std::is_same_v<T, MmaType<C>>;
  static_assert(!kIsConverted || kIsBf16<T>, "only bf16 queries can be converted, to fp16");

  const T* rows[2];
  Chunk chunks[2][kWidth / 32];
  int positions[2];       // each row's token; after `load`, its position, or -1 if the sequence lacks that token
  float descale[2] = {};  // undoes the scaling of a converted row

  // This reads no global memory. The empty statement keeps its arithmetic ahead of the PDL wait, where it is free.
  __device__ Queries(const Params& p, const WorkTile& work, int first_channel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(8 * half + int(threadIdx.x % kLanes / 4), work.rows - 1);  // spare rows repeat the last
      const WorkTile::Query query = work.query(p, row);
      const int channel = first_channel + 8 * quad_lane();
      rows[half] = static_cast<const T*>(p.q) + p.q_strides.of(work.batch, query.token, query.head) + channel;
      positions[half] = query.token;
      asm volatile("" : "+l"(rows[half]), "+r"(positions[half]));
    }
  }

  __device__ void load(const WorkTile& work, int width) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i)
        chunks[half][i].ld_global(or_zeros(32 * i + 8 * quad_lane() < width, rows[half]) + 32 * i);
      positions[half] = positions[half] < work.tokens ? work.first_new + positions[half] : -1;
    }
  }

  // This is apart from the loads, or ptxas would wait for them before it issues those of the first keys. With 8 rows or
  // fewer, nothing reads the scores of the second half.
  __device__ void convert(int rows) {
    if (kIsConverted) descale[0] = to_fp16(chunks[0]);
    if (kIsConverted && rows > 8) descale[1] = to_fp16(chunks[1]);
  }

  // Converts a row from bf16, times the power of two that puts its amax at the top of fp16's range. Returns the inverse
  // of that power.
  static __device__ float to_fp16(Chunk (&row)[kWidth / 32]) {
    uint32_t amax_pair = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i)
      asm("{.reg .b32 a; abs.bf16x2 a, %1; max.bf16x2 %0, %0, a;}" : "+r"(amax_pair) : "r"(row[i / 4].at[i % 4]));
    const float amax = quad_max(fmaxf(unpack<bf16>(amax_pair).x, unpack<bf16>(amax_pair).y));
    const int biased_exponent = max((__float_as_int(amax) >> 23) - 15, 1);
    const float scale = __int_as_float((254 - biased_exponent) << 23);
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float2 pair = unpack<bf16>(row[i / 4].at[i % 4]);
      row[i / 4].at[i % 4] = pack<fp16>(pair.x * scale, pair.y * scale);
    }
    return __int_as_float(biased_exponent << 23);
  }

  // S = Q K^T. scores[half][i] belongs to row g + 8 half and key 4p + i.
  __device__ void gemm_qk(float (&scores)[2][4], const Keys<C, kWidth>& keys) const {
    float acc[2][4] = {};
#pragma unroll
    for (int k_step = 0; k_step < kWidth / 16; ++k_step) {
      const uint32_t* upper = chunks[0][k_step / 2].at + k_step % 2 * 2;
      const uint32_t* lower = chunks[1][k_step / 2].at + k_step % 2 * 2;
      const uint32_t a[4] = {upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t b[2];
        keys.fragment(b, half, k_step);
        mma<MmaType<C>>(acc[half], a, b);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[i / 4][i % 4] = acc[i % 4 / 2][i / 4 * 2 + i % 2];
      if constexpr (kIsConverted) scores[i / 4][i % 4] *= descale[i / 4];
    }
  }
};
