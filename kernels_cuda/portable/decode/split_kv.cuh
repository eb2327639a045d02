// Decode's epilogue. It combines the partial results of a block's warps, then those of a unit's splits, and writes the
// output. The last block of a unit to finish does the split-KV reduction, so that takes no second launch.
#pragma once
#include "params.cuh"

// A stored row is its acc and then this many floats: row_max, row_sum, and padding against bank conflicts.
constexpr int kRowStats = 4;

// Four channels of one row, not yet normalised. `acc` and `row_sum` are relative to `row_max`, which is to base 2.
struct Partial {
  float4 acc = {};
  float row_max = kNoKey;
  float row_sum = 0;

  // Adds `count` stored rows of `width` channels, `stride` floats apart, in an order that depends on nothing else.
  template <int kLoadsInFlight, class Load>
  __device__ void add(const float* row, int stride, int count, int channel, int width, Load load) {
    for (int first = 0; first < count; first += kLoadsInFlight) {
      // Load some parts, and find the new maximum.
      float4 accs[kLoadsInFlight];
      float2 stats[kLoadsInFlight];  // row_max and row_sum
      float new_max = row_max;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const float* part = row + min(first + i, count - 1) * stride;
        accs[i] = load(reinterpret_cast<const float4*>(part + channel));
        stats[i] = load(reinterpret_cast<const float2*>(part + width));
        new_max = fmaxf(new_max, stats[i].x);
      }

      // Rescale what has been added so far.
      const float rescale = exp2_approx(row_max - new_max);
      row_max = new_max;
      row_sum *= rescale;
      acc = {acc.x * rescale, acc.y * rescale, acc.z * rescale, acc.w * rescale};

      // Add the parts.
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const float weight = first + i < count ? exp2_approx(stats[i].x - row_max) : 0;
        row_sum += weight * stats[i].y;
        acc.x += weight * accs[i].x;
        acc.y += weight * accs[i].y;
        acc.z += weight * accs[i].z;
        acc.w += weight * accs[i].w;
      }
    }
  }

  // Normalises, and stores the output and the LSE. The sink enters only the denominator: if it overflows, the output is
  // zero.
  template <class T>
  __device__ void store_output(const Params& p, const WorkTile& work, int row, int channel) const {
    const WorkTile::Query query = work.query(p, row);
    const float sum = work.is_poisoned ? not_a_number() : row_sum;
    const float sink = p.sinks ? exp2_approx(p.sink_type.real(p.sinks, query.head) * kLog2e - row_max) : 0;
    const float v_scale = p.v_scale ? p.v_scale_type.real(p.v_scale, work.kv_head) : p.v_factor;
    const float scale = __fdividef(v_scale, sum + sink);
    T* out = static_cast<T*>(p.out) + p.out_strides.of(work.batch, query.token, query.head) + channel;
    const uint2 channels = {pack<T>(acc.x * scale, acc.y * scale), pack<T>(acc.z * scale, acc.w * scale)};
    *reinterpret_cast<uint2*>(out) = sum == 0 ? uint2{} : channels;
    const int64_t first_head = (int64_t(work.batch) * p.tokens + query.token) * p.kv_heads.value * p.group.value;
    if (p.lse && channel == 0) p.lse[first_head + query.head] = (row_max + __log2f(sum)) * kLn2;
  }
};

// Returns the counter's old value. After `last` the counter wraps to zero, which leaves it ready for the next call.
__device__ inline uint32_t atom_inc_acq_rel(int* counter, int last) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(last) : "memory");
  return old;
}

// `warp_results` is [kWarps, block_rows, kWidth + kRowStats], in shared memory. The warps of a team hold successive
// channels for the same keys. A thread takes four channels of a row at a time.
template <class T, int kWidth>
__device__ void combine(const Params& p, const WorkTile& work, const float* warp_results) {
  const int dim = 4 * p.quads.value;
  const int vectors = work.rows * p.quads.value;
  const int warp_stride = p.block_rows * (kWidth + kRowStats);
  const int row_stride = dim + kRowStats;
  const int split_stride = p.block_rows * row_stride;
  float* split_results = p.partials + int64_t(work.unit) * p.splits.value * split_stride;

  // Combine the teams. A unit with one split is then done; otherwise the result goes to global memory.
  for (int vector = threadIdx.x; vector < vectors; vector += kThreads) {
    int row = vector;
    const int channel = 4 * p.quads.peel(row);
    const float* first_team = warp_results + channel / kWidth * warp_stride + row * (kWidth + kRowStats);
    const auto load = [](auto* x) { return *x; };
    Partial partial;
    partial.add<kWarps>(first_team, warp_stride << p.team_bits, kWarps >> p.team_bits, channel % kWidth, kWidth, load);
    if (work.splits == 1) {
      partial.store_output<T>(p, work, row, channel);
    } else {
      float* to = split_results + work.split * split_stride + row * row_stride;
      *reinterpret_cast<float4*>(to + channel) = partial.acc;
      if (channel == 0) *reinterpret_cast<float2*>(to + dim) = {partial.row_max, partial.row_sum};
    }
  }
  if (work.splits == 1) return;

  // Count this block in. Only the last one to arrive goes on.
  __syncthreads();
  uint32_t arrived = 0;
  if (threadIdx.x == 0) arrived = atom_inc_acq_rel(p.counters + work.unit, work.splits - 1);
  if (!__syncthreads_or(arrived == work.splits - 1)) return;

  // Combine the splits. Other SMs wrote them, so the loads bypass L1.
  for (int vector = threadIdx.x; vector < vectors; vector += kThreads) {
    int row = vector;
    const int channel = 4 * p.quads.peel(row);
    const auto load = [](auto* x) { return __ldcg(x); };
    Partial partial;
    partial.add<16>(split_results + row * row_stride, split_stride, work.splits, channel, dim, load);
    partial.store_output<T>(p, work, row, channel);
  }
}
