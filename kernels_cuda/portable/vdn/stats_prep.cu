// The four operands of a frame's statistics: k, k in fp32, k · beta in fp32, and v · beta.
//
// A block owns consecutive rows of the walk (see vdn_rows.cuh). A thread has four channels of kRows of them: with
// eight, each fp32 store would fill half of every sector. No shared memory; the four writes bound its speed.
#include "walk.cuh"

constexpr int kThreads = 256, kResidentThreads = 1024, kRows = 2;

// Mirrors `PrepParams` in ops/vdn/stages/cubin.py.
struct Params {
  Operand key, value, beta;  // a row of beta is one number
  Operand key_copy, key_fp32, scaled_key, scaled_value;
  Walk walk;
};

template <class T>
__device__ inline float4 unpack4(const uint2& from) {
  const float2 low = unpack<T>(from.x), high = unpack<T>(from.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline float4 times(const float4& x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

template <class T, class W>
__device__ void prepare(const Params& p) {
  const uint32_t lane = p.walk.lane();
  Place places[kRows];
  uint2 keys[kRows], values[kRows];
  W betas[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    places[i] = Place(p.walk, blockIdx.x * kRows + i, kThreads);
    keys[i] = __ldg(places[i].in<uint2>(p.key, lane));
    values[i] = __ldg(places[i].in<uint2>(p.value, lane));
    betas[i] = __ldg(places[i].in<W>(p.beta, 0));
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const Place& place = places[i];
    const float beta = float(betas[i]);
    const float4 key = unpack4<T>(keys[i]), value = times(unpack4<T>(values[i]), beta);
    *place.in<uint2>(p.key_copy, lane) = keys[i];
    *place.in<float4>(p.key_fp32, lane) = key;
    *place.in<float4>(p.scaled_key, lane) = times(key, beta);
    *place.in<uint2>(p.scaled_value, lane) = uint2{pack<T>(value.x, value.y), pack<T>(value.z, value.w)};
  }
}

VDN_KERNELS(vdn_stats_prep, prepare, bf16)
VDN_KERNELS(vdn_stats_prep, prepare, fp16)
