// dk and dv of 4-bit attention, where dv takes quantised weights. The main loop is in sparse_key_gradients.cuh.
//
// A block stays resident and owns 128 keys of one head at a time: 64 to a consumer warpgroup, with dk and dv in
// registers. Shared memory holds their k and v, and a ring of q, d_out and the queries' statistics.
// A warp's 16 keys are one group, so a scale is a maximum across lanes. Only scales are shuffled, two at a time.
// The rounding runs while the tensor cores add to dk; they bound the kernel.
#include "nvfp4_weights.cuh"
#include "sm90/block_sparse/key_gradients.cuh"

struct QuantizedTail {
  static constexpr int kStages = 4, kStats = 4;

  bool is_padding[2], has_padding;

  __device__ explicit QuantizedTail(const RowPair& keys) : is_padding{keys.tokens[0] < 0, keys.tokens[1] < 0} {
    has_padding = __any_sync(kAllLanes, is_padding[0] || is_padding[1]);
  }

  template <class T, int N, class Reader>
  __device__ void add(float (&dk)[N], float (&dv)[N], float (&weights)[32], float (&d_weights)[32],
                      const Reader& reader) const {
    uint32_t rounded[16], d_scores[16];
    if (has_padding) {
#pragma unroll
      for (int i = 0; i < 32; ++i) weights[i] = is_padding[i / 2 % 2] ? 0 : weights[i];
    }
    wgmma::wait(d_weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) d_weights[i] *= weights[i];
    pack_fragment<T>(d_scores, d_weights);
    wgmma::start_sum<T>(dk, d_scores, reader.tile(0));
    reader.keep_order(), wgmma::pin(weights);
#pragma unroll
    for (int block = 0; block < 8; ++block) {
      const float* w = weights + 4 * block;
      const float2 total = stat_pair(reader.stats(), block, kDenominator);
      const float2 share = stat_pair(reader.stats(), block, kInverse);
      __half2 scales = nvfp4::scales(fmaxf(w[0], w[2]) * total.x * (1.f / 6), fmaxf(w[1], w[3]) * total.y * (1.f / 6));
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) scales = __hmax2(scales, __shfl_xor_sync(kAllLanes, scales, lanes));
      const float low = __low2float(scales) * nvfp4::kLift * share.x,
                  high = __high2float(scales) * nvfp4::kLift * share.y;
      const float2 inverse = {nvfp4::inverse(low), nvfp4::inverse(high)};
      rounded[2 * block] = nvfp4::round(w[0] * inverse.x, w[1] * inverse.y, pack<bf16>(low, high));
      rounded[2 * block + 1] = nvfp4::round(w[2] * inverse.x, w[3] * inverse.y, pack<bf16>(low, high));
    }
    wgmma::start_sum<T>(dv, rounded, reader.tile(1));
    wgmma::wait(dk, dv, d_scores);
  }
};

template <class T, int D>
__device__ void qat_dkdv(const Streams& streams, const Schedule& schedule, const Params& params) {
  key_gradients<T, D, QuantizedTail>(streams, schedule, params);
}

TW_SPARSE_KERNEL(qat_dkdv, bf16, 128)
