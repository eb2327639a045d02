// Merges attention results over disjoint sets of keys, by an online softmax over their LSEs.
//
// A block owns 1024 consecutive values of the result, eight to a thread, and uses no shared memory. Latency bounds its
// speed, so a thread reads four parts at a time.
#include "indices.cuh"
#include "rows.cuh"
#include "scalars.cuh"

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;

struct Params {
  const void* outs;
  const float* lses;
  const void* sinks;  // may be null
  uint4* out;         // contiguous, as `lse` is
  float* lse;
  Strides out_strides, lse_strides;
  int64_t out_part, lse_part, threads;  // the strides from one part to the next, and the threads that have work
  Scalars sink_type;
  int parts, tokens, heads, chunks;  // `chunks` is dim / 8
};

template <class T>
__device__ void merge(const Params& p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= p.threads) return;
  int64_t index = thread;
  const int chunk = peel(index, p.chunks);
  const int64_t row = index;
  const int head = peel(index, p.heads);
  const int token = peel(index, p.tokens);
  const int batch = index;
  const T* outs = static_cast<const T*>(p.outs) + p.out_strides.of(batch, token, head) + 8 * chunk;
  const float* lses = p.lses + p.lse_strides.of(batch, token, head);
  const float sink = p.sinks ? p.sink_type.real(p.sinks, head) : -infinity();

  float acc[8] = {};
  float row_sum = 0;
  float row_max = kNoKey;
  for (int first = 0; first < p.parts; first += kLoadsInFlight) {
    // Load some parts, and find the new maximum.
    uint4 chunks[kLoadsInFlight] = {};
    float part_lse[kLoadsInFlight];
    float new_max = row_max;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const bool exists = first + i < p.parts;
      if (exists) chunks[i] = *reinterpret_cast<const uint4*>(outs + (first + i) * p.out_part);
      part_lse[i] = exists ? lses[(first + i) * p.lse_part] : -infinity();
      new_max = fmaxf(new_max, part_lse[i]);
    }

    // Rescale what has been added so far.
    const float rescale = exp2_approx((row_max - new_max) * kLog2e);
    row_max = new_max;
    row_sum *= rescale;
#pragma unroll
    for (float& value : acc) value *= rescale;

    // Add the parts.
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const float weight = exp2_approx((part_lse[i] - row_max) * kLog2e);
      float values[8];
      unpack8<T>(part_lse[i] == -infinity() ? uint4{} : chunks[i], values);  // an empty part may hold NaN
      row_sum += weight;
#pragma unroll
      for (int j = 0; j < 8; ++j) acc[j] += weight * values[j];
    }
  }

  // Normalise. The sink enters only the denominator.
  const float scale = row_sum == 0 ? 0 : __fdividef(1, row_sum + exp2_approx((sink - row_max) * kLog2e));
#pragma unroll
  for (float& value : acc) value *= scale;
  p.out[thread] = pack8<T>(acc);
  if (chunk == 0) p.lse[row] = row_max + logf(row_sum);
}

extern "C" __global__ __launch_bounds__(kThreads) void merge_attention_bf16(const Params p) { merge<bf16>(p); }
extern "C" __global__ __launch_bounds__(kThreads) void merge_attention_fp16(const Params p) { merge<fp16>(p); }
