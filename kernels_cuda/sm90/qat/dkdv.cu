// dk and dv of 4-bit attention, where dv takes quantised weights. The main loop is ../block_sparse/dkdv_mainloop.cuh.
//
// A persistent, warp-specialised block owns 128 keys of one head at a time: 64 to a consumer warpgroup, with dk and dv
// in registers. Shared memory holds their k and v, and a pipeline of q, d_out and the queries' statistics.
// A warp's 16 keys are one NVFP4 group, so a scale is a maximum across lanes. Only scales are shuffled, two at a time.
// The rounding runs while the tensor cores add to dk; they bound the kernel.
#include "nvfp4_weights.cuh"
#include "sm90/block_sparse/dkdv_mainloop.cuh"

struct QuantizedUpdate {
  static constexpr int kStages = 4;
  static constexpr int kStats = 4;

  bool is_padding[2], has_padding;

  __device__ explicit QuantizedUpdate(const RowPair& keys) : is_padding{keys.tokens[0] < 0, keys.tokens[1] < 0} {
    has_padding = __any_sync(kAllLanes, is_padding[0] || is_padding[1]);
  }

  template <class T, int N, class Pipeline>
  __device__ void accumulate(float (&dk)[N], float (&dv)[N], float (&weights)[32], float (&d_weights)[32],
                             const PairConsumer<Pipeline>& consumer) const {
    uint32_t quantized[16], d_scores[16];

    // Zero the weights of padding keys, which must not count towards a scale.
    if (has_padding) {
#pragma unroll
      for (int i = 0; i < 32; ++i) weights[i] = is_padding[i / 2 % 2] ? 0 : weights[i];
    }

    // Issue dk += d_scores · q, where d_scores = weights * d_weights takes the unquantised weights.
    wgmma::wait_group(d_weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) d_weights[i] *= weights[i];
    pack_fragment<T>(d_scores, d_weights);
    wgmma::gemm_nn<T>(dk, d_scores, consumer.tile(kQueries));
    consumer.end_basic_block();
    wgmma::fence_operand(weights);

    // Quantise the weights while that matmul is in flight. Each iteration takes two queries: `low` and `high`.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* w = weights + 4 * i;
      const float2 row_sum = stat_pair(consumer.stats(), i, kRowSum);
      const float2 inverse_sum = stat_pair(consumer.stats(), i, kInverseSum);

      // A scale comes from the weights relative to row_max, which are the normalised ones times row_sum.
      __half2 scales =
          nvfp4::scales(fmaxf(w[0], w[2]) * row_sum.x * (1.f / 6), fmaxf(w[1], w[3]) * row_sum.y * (1.f / 6));
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) scales = __hmax2(scales, __shfl_xor_sync(kAllLanes, scales, lanes));

      // Divided by row_sum again, it applies to the normalised weights.
      const float low = __low2float(scales) * nvfp4::kLift * inverse_sum.x;
      const float high = __high2float(scales) * nvfp4::kLift * inverse_sum.y;
      const float2 inverse = {nvfp4::inverse(low), nvfp4::inverse(high)};
      quantized[2 * i] = nvfp4::round(w[0] * inverse.x, w[1] * inverse.y, pack<bf16>(low, high));
      quantized[2 * i + 1] = nvfp4::round(w[2] * inverse.x, w[3] * inverse.y, pack<bf16>(low, high));
    }

    // Add quantized · d_out to dv.
    wgmma::gemm_nn<T>(dv, quantized, consumer.tile(kOutputGradients));
    wgmma::wait_group(dk, dv, d_scores);
  }
};

template <class T, int D>
__device__ void qat_dkdv(const Streams& streams, const Schedule& schedule, const Params& params) {
  static_assert(kIsBf16<T>, "the weights are rounded on the bits of bf16");
  run_dkdv<T, D, QuantizedUpdate>(streams, schedule, params);
}

TW_SPARSE_KERNEL(qat_dkdv, bf16, 128)
