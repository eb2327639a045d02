// Joins attention results over disjoint sets of keys.
//
// A block owns 1024 consecutive values of the result, eight to a thread, and uses no shared memory. Latency bounds its
// speed, so a thread reads four parts at a time.
#include "indices.cuh"
#include "rows.cuh"
#include "scalars.cuh"

constexpr int kThreads = 128, kTogether = 4;

// Mirrors `Params` in ops/decode/cubin_merge.py.
struct Params {
  const void* outs;
  const float* lses;
  const void* sinks;  // may be null
  uint4* out;         // contiguous, as `lse` is
  float* lse;
  Strides out_strides, lse_strides;
  int64_t out_part, lse_part, threads;
  Scalars sink_type;
  int parts, tokens, heads, chunks;  // chunks: dim / 8
};

template <class T>
__device__ void merge(const Params& p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= p.threads) return;
  int64_t index = thread;
  const int chunk = peel(index, p.chunks);
  const int64_t row = index;
  const int head = peel(index, p.heads), token = peel(index, p.tokens), batch = index;
  const T* outs = static_cast<const T*>(p.outs) + p.out_strides.of(batch, token, head) + 8 * chunk;
  const float* lses = p.lses + p.lse_strides.of(batch, token, head);
  const float sink = p.sinks ? p.sink_type.real(p.sinks, head) : -infinity();

  float sums[8] = {}, total = 0, top = kNoKey;
  for (int first = 0; first < p.parts; first += kTogether) {
    uint4 chunks[kTogether] = {};
    float logs[kTogether], raised = top;
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const bool exists = first + i < p.parts;
      if (exists) chunks[i] = *reinterpret_cast<const uint4*>(outs + (first + i) * p.out_part);
      logs[i] = exists ? lses[(first + i) * p.lse_part] : -infinity();
      raised = fmaxf(raised, logs[i]);
    }
    const float shrink = exp2_approx((top - raised) * kLog2e);
    top = raised, total *= shrink;
#pragma unroll
    for (float& sum : sums) sum *= shrink;
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const float weight = exp2_approx((logs[i] - top) * kLog2e);
      float values[8];
      unpack8<T>(logs[i] == -infinity() ? uint4{} : chunks[i], values);  // an empty part may hold NaN
      total += weight;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += weight * values[j];
    }
  }
  const float factor = total == 0 ? 0 : __fdividef(1, total + exp2_approx((sink - top) * kLog2e));
#pragma unroll
  for (float& sum : sums) sum *= factor;
  p.out[thread] = pack8<T>(sums);
  if (chunk == 0) p.lse[row] = top + logf(total);
}

extern "C" __global__ __launch_bounds__(kThreads) void merge_attention_bf16(const Params p) { merge<bf16>(p); }
extern "C" __global__ __launch_bounds__(kThreads) void merge_attention_fp16(const Params p) { merge<fp16>(p); }
