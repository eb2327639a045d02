// Joins the partial results of a decode block's warps, then those of a unit's blocks, and writes the output.
#pragma once
#include "params.cuh"

// Four channels of one row, not yet divided. `top` is the base-2 maximum that `sum` and `total` are relative to.
struct Partial {
  static constexpr int kExtra = 4;  // floats after a stored row: top, total, and padding against bank conflicts

  float4 sum = {};
  float top = kNoKey, total = 0;

  // Adds `count` stored rows, `stride` floats apart, in an order that depends on nothing else.
  template <int kBatch, class Load>
  __device__ void add(const float* row, int stride, int count, int channel, int width, Load load) {
    for (int first = 0; first < count; first += kBatch) {
      float4 sums[kBatch];
      float2 stats[kBatch];
      float raised = top;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* part = row + min(first + i, count - 1) * stride;
        sums[i] = load(reinterpret_cast<const float4*>(part + channel));
        stats[i] = load(reinterpret_cast<const float2*>(part + width));
        raised = fmaxf(raised, stats[i].x);
      }
      const float shrink = exp2_approx(top - raised);
      top = raised, total *= shrink, sum = {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < count ? exp2_approx(stats[i].x - top) : 0;
        total += weight * stats[i].y;
        sum.x += weight * sums[i].x, sum.y += weight * sums[i].y, sum.z += weight * sums[i].z,
            sum.w += weight * sums[i].w;
      }
    }
  }

  template <class T>
  __device__ void finish(const Params& p, const Block& block, int row, int channel) const {
    const Block::Query query = block.query(p, row);
    const float known = block.is_poisoned ? not_a_number() : total;
    const float sink = p.sinks ? exp2_approx(p.sink_type.real(p.sinks, query.head) * kLog2e - top) : 0;
    const float v_scale = p.v_scale ? p.v_scale_type.real(p.v_scale, 0) : p.v_factor;
    const float factor = known == 0 ? 0 : __fdividef(v_scale, known + sink);
    T* out = static_cast<T*>(p.out) + p.out_strides.of(block.batch, query.token, query.head) + channel;
    *reinterpret_cast<uint2*>(out) = {pack<T>(sum.x * factor, sum.y * factor), pack<T>(sum.z * factor, sum.w * factor)};
    const int64_t position = (int64_t(block.batch) * p.tokens + query.token) * p.kv_heads.value * p.group.value;
    if (p.lse && channel == 0) p.lse[position + query.head] = (top + __log2f(known)) * kLn2;
  }
};

// How many came before. After `last` the counter wraps, which leaves it ready for the next call.
__device__ inline uint32_t arrive(int* counter, int last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

// `warps` is [kWarps, block_rows, kWidth + kExtra]. The warps of a team hold the same keys' successive channels.
template <class T, int kWidth>
__device__ void merge(const Params& p, const Block& block, const float* warps) {
  const int dim = 4 * p.quads.value, items = block.rows * p.quads.value;
  const int warp_stride = p.block_rows * (kWidth + Partial::kExtra), row_stride = dim + Partial::kExtra;
  const int split_stride = p.block_rows * row_stride;
  float* splits = p.partials + int64_t(block.unit) * p.splits.value * split_stride;
  for (int item = threadIdx.x; item < items; item += kThreads) {
    int row = item;
    const int channel = 4 * p.quads.peel(row);
    Partial partial;
    partial.add<kWarps>(warps + channel / kWidth * warp_stride + row * (kWidth + Partial::kExtra),
                        warp_stride << p.team_bits, kWarps >> p.team_bits, channel % kWidth, kWidth,
                        [](auto* x) { return *x; });
    if (block.splits == 1) {
      partial.finish<T>(p, block, row, channel);
    } else {
      float* to = splits + block.split * split_stride + row * row_stride;
      *reinterpret_cast<float4*>(to + channel) = partial.sum;
      if (channel == 0) *reinterpret_cast<float2*>(to + dim) = {partial.top, partial.total};
    }
  }
  if (block.splits == 1) return;

  // The last block to arrive finishes the unit.
  __syncthreads();
  uint32_t arrived = 0;
  if (threadIdx.x == 0) arrived = arrive(p.counters + block.unit, block.splits - 1);
  if (!__syncthreads_or(arrived == block.splits - 1)) return;
  for (int item = threadIdx.x; item < items; item += kThreads) {
    int row = item;
    const int channel = 4 * p.quads.peel(row);
    Partial partial;
    partial.add<16>(splits + row * row_stride, split_stride, block.splits, channel, dim,
                    [](auto* x) { return __ldcg(x); });
    partial.finish<T>(p, block, row, channel);
  }
}
