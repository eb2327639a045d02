// The four operands of a frame's statistics: k, k in fp32, k · beta in fp32, and v · beta.
//
// A block owns consecutive rows (see walk.cuh). A thread has four channels of kRows of them: with
// eight, each fp32 store would fill half of every sector. It uses no shared memory; the four writes bound its speed.
#include "walk.cuh"

constexpr int kThreads = 256;
constexpr int kResidentThreads = 1024;
constexpr int kRows = 2;  // of a thread

struct Params {
  Operand key, value, beta;  // a row of beta is one number
  Operand key_copy, key_fp32, scaled_key, scaled_value;
  Walk walk;
};

template <class T>
__device__ inline float4 unpack4(const uint2& from) {
  const float2 low = unpack<T>(from.x);
  const float2 high = unpack<T>(from.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline float4 times(const float4& x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

template <class T, class W>
__device__ void stats_prep(const Params& p) {
  const uint32_t lane = p.walk.lane();
  RowCoord rows[kRows];
  uint2 keys[kRows], values[kRows];
  W betas[kRows];
  // Issue every load.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    rows[i] = RowCoord(p.walk, blockIdx.x * kRows + i, kThreads);
    keys[i] = __ldg(rows[i].at<uint2>(p.key, lane));
    values[i] = __ldg(rows[i].at<uint2>(p.value, lane));
    betas[i] = __ldg(rows[i].at<W>(p.beta, 0));
  }

  // Scale each row, and store its four results.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const RowCoord& row = rows[i];
    const float beta = float(betas[i]);
    const float4 key = unpack4<T>(keys[i]);
    const float4 value = times(unpack4<T>(values[i]), beta);
    *row.at<uint2>(p.key_copy, lane) = keys[i];
    *row.at<float4>(p.key_fp32, lane) = key;
    *row.at<float4>(p.scaled_key, lane) = times(key, beta);
    *row.at<uint2>(p.scaled_value, lane) = uint2{pack<T>(value.x, value.y), pack<T>(value.z, value.w)};
  }
}

VDN_KERNELS(vdn_stats_prep, stats_prep, bf16)
VDN_KERNELS(vdn_stats_prep, stats_prep, fp16)
