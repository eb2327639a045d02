// Writes the new tokens' keys and values into the cache. T is their type, and C that of the cache.
//
// No block waits for another, because a block that reads a new key from the cache first writes that key itself. Blocks
// that share a key write the same bytes.
#pragma once
#include "fp8.cuh"
#include "params.cuh"

// Whether attention reads the new tokens where they came from. It can if the cache would hold the same bytes in the
// same order, and the write then waits until the epilogue. Otherwise it reads them back from the cache after a barrier.
template <class C, bool kTransposed>
constexpr bool kReadsNewTokens = !kIsFp8<C> && !kTransposed;

// Four channels of a new key or value, as the cache holds them.
template <class T, class C>
struct alignas(4 * sizeof(C)) Vec4 {
  C at[4];

  // An fp8 cache holds `from / scale`, where a scale of 0 counts as 1.
  __device__ Vec4(const Vec4<T, T>& from, float scale) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kIsFp8<C>) at[i].bits = to_e4m3(float(from.at[i]) / (scale == 0 ? 1 : scale));
      else at[i] = from.at[i];
    }
  }
};

// Writes the block's new keys and values, a key to a warp at a time. The last warp gets the first key, since that warp
// seldom has other work in the epilogue.
template <class T, class C, bool kTransposed>
__device__ void append(const Params& p, const WorkTile& work) {
  const float k_scale = kIsFp8<C> && p.k_scale ? p.k_scale_type.real(p.k_scale, work.kv_head) : p.k_factor;
  const float v_scale = kIsFp8<C> && p.v_scale ? p.v_scale_type.real(p.v_scale, work.kv_head) : p.v_factor;
#pragma unroll 1
  for (int key = work.first_written + kWarps - 1 - warp_index(); key < work.end; key += kWarps) {
    const int token = key - work.first_new;
    const T* k_new = static_cast<const T*>(p.k_new) + p.k_new_strides.of(work.batch, token, work.kv_head);
    const T* v_new = static_cast<const T*>(p.v_new) + p.v_new_strides.of(work.batch, token, work.kv_head);
#pragma unroll 1
    for (int vector = lane_index(); vector < p.quads.value; vector += kLanes) {
      // Load four channels, and only then look up the page, so that both are in flight together.
      const Vec4<T, T> k = reinterpret_cast<const Vec4<T, T>*>(k_new)[vector];
      const Vec4<T, T> v = reinterpret_cast<const Vec4<T, T>*>(v_new)[vector];
      const WorkTile::Place place = work.place(p, key, true);
      if (place.has_bad_page) break;

      // Convert and store the value, and then the key.
      const Vec4<T, C> stored(v, v_scale);
      C* row = static_cast<C*>(p.v) + place.v;
      if constexpr (kTransposed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) row[(4 * vector + i) * p.v_channel] = stored.at[i];
      } else {
        reinterpret_cast<Vec4<T, C>*>(row)[vector] = stored;
      }
      reinterpret_cast<Vec4<T, C>*>(static_cast<C*>(p.k) + place.k)[vector] = {k, k_scale};
    }
  }
}
