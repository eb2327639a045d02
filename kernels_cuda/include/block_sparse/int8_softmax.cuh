// The online softmax of the 8-bit kernels, for a lane's two rows, with their prologue and epilogue.
//
// Eight bits cannot span a long row's weights, and FP8 wgmma adds in only 14 bits. So each round of one or two steps
// subtracts its own maximum, whose weight becomes the largest byte, and the tensor cores add up that round alone. The
// fp32 accumulator then moves to the round's scale, up or down, in the same FMA that adds the round. So an attention
// sink costs only its own round any precision, and nothing branches on the data.
//
// Scores become fp16 pairs as soon as they are scaled, which halves the work on them. That rounding is far smaller
// than the error that INT8 has already given them.
#pragma once
#include "block_sparse/forward.cuh"
#include "block_sparse/int8.cuh"
#include "block_sparse/summaries.cuh"
#include "loads.cuh"

// What the pack pass wrote.
struct Packed {
  const void* groups;    // PackedGroup [batch, heads, head_groups]
  const void* channels;  // PackedChannels [batch, heads]
  int heads, head_groups;

  template <int D>
  __device__ const PackedGroup<D>* groups_of(int batch, int head) const {
    return static_cast<const PackedGroup<D>*>(groups) + int64_t(batch * heads + head) * head_groups;
  }
  template <int D>
  __device__ const PackedChannels<D>& channels_of(const Schedule& s, const LaneRows& queries) const {
    const int head = queries.batch * heads + queries.head / uint32_t(s.sharing_heads);
    return static_cast<const PackedChannels<D>*>(channels)[head];
  }
};

// An exponent is a base-2 score times this. In fp16 it then resolves scores of 1/512, and saturates at 2e9.
constexpr float kOctave = 0x1p-15f;
// A weight is computed as its byte times this. In fp16 it is then subnormal, and its bits are that byte.
constexpr float kByteUnit = 0x1p-24f;

// Turns a pair of biases in nats into exponents.
__device__ inline half2 exponents_of(float2 nats) {
  return __floats2half2_rn(nats.x * (kLog2e * kOctave), nats.y * (kLog2e * kOctave));
}

// `Weights::of` turns a pair of exponents into weights. Exponent 0 gives `Weights::kLargest`, and NaN gives 0.
template <int D, class Weights>
class Int8Softmax {
 public:
  // Loads the warp's queries as an INT8 A operand, with a scale for each row. The softmax scale's sign goes into q.
  template <class T>
  __device__ void load_queries(uint32_t (&q)[D / 8], const PackedChannels<D>& channels, const Params& p,
                               const LaneRows& at) {
    Fp32Rows<D> rows;
    rows.template load<T>(p.q, at);
    float mean_scores[2] = {};
    rows.for_each([&](float x, int row, int channel) { mean_scores[row] += x * __ldg(channels.key_means + channel); });
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float scale = max_nan(lanes_max_nan<1, 4>(rows.amax(row)) * (1.f / 127), kLeastScale);
      factors[row] = copysignf(rcp_approx(scale), p.scale);
      scale_[row] = scale * (fabsf(p.scale) * (kLog2e * kOctave));
      row_sum_[row] = fmaf(scale, 0, __ldg(&channels.poison));  // NaN, unless the query and all keys are finite

      // The epilogue adds the score of the keys' mean to the lse. Until then `p.lse` keeps it, which saves a register.
      st_global_if(stores_lse(at, row), row_start<float, float>(p.lse, at, row), quad_sum(mean_scores[row]) * p.scale);
    }
    rows.quantize_rows(q, factors);
  }

  // A round calls `scale_scores` for each step, `rescale` once, `quantize_weights` for each step, then `add_product`.

  // Scales a step's integer scores into exponents, and takes their maxima. A quarter whose scale is NaN is masked.
  // With `kHasBiases`, lane i holds the biases of keys 2 i and 2 i + 1.
  template <bool kOpensRound, bool kHasBiases, class Score>
  __device__ void scale_scores(half2 (&exponents)[16], const Score (&scores)[32], const uint32_t (&key_scales)[4],
                               half2 lane_biases) {
    half2 biases;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float factor = scale_[i % 2] * __uint_as_float(key_scales[i / 4]);
      asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
          : "=r"(reinterpret_cast<uint32_t&>(exponents[i]))
          : "f"(scores[2 * i + 1] * factor), "f"(scores[2 * i] * factor));
      if (kHasBiases && i % 2 == 0) biases = __shfl_sync(kAllLanes, lane_biases, 2 * i + quad_lane());
      if (kHasBiases) exponents[i] += biases;
      lane_maxima_[i % 2] = kOpensRound && i < 2 ? exponents[i] : __hmax2(lane_maxima_[i % 2], exponents[i]);
    }
  }

  // Finds the round's maximum in each row, and the correction that takes `acc_` and `row_sum_` to its scale.
  __device__ void rescale() {
    const auto& [first, second] = lane_maxima_;
    half2 new_max = __hmax2(__hmax2(__lows2half2(first, second), __highs2half2(first, second)), floor_);
    new_max = __hmax2(new_max, __shfl_xor_sync(kAllLanes, new_max, 1));
    new_max = __hmax2(new_max, __shfl_xor_sync(kAllLanes, new_max, 2));
    correction_[0] = exp2_approx(__low2float(round_max_ - new_max) * (1 / kOctave));
    correction_[1] = exp2_approx(__high2float(round_max_ - new_max) * (1 / kOctave));
    floor_ = __hmax2(floor_, new_max - __float2half2_rn(kDeepestRound * kOctave));
    round_max_ = new_max;
  }

  // Turns a step's exponents into an A operand of weights.
  __device__ void quantize_weights(uint32_t (&bytes)[8], const half2 (&exponents)[16]) const {
    const auto pair = [&](int i) {
      const half2 weights = Weights::of(exponents[i] - (i % 2 ? __high2half2(round_max_) : __low2half2(round_max_)));
      return reinterpret_cast<const uint32_t&>(weights);
    };
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes[i] = __byte_perm(pair(i / 2 * 4 + i % 2), pair(i / 2 * 4 + i % 2 + 2), 0x6420);
  }

  // Adds the fragment of the round's weights · v that covers core matrix `index` of the values. The last is the tail.
  __device__ void add_product(int index, const float* product) {
    if (index < D / 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) acc_[4 * index + i] = fmaf(acc_[4 * index + i], correction_[i / 2], product[i]);
    } else {
#pragma unroll
      for (int row = 0; row < 2; ++row) row_sum_[row] = fmaf(row_sum_[row], correction_[row], product[2 * row]);
    }
  }

  // Makes both rows' results NaN.
  __device__ void poison() { row_sum_[0] = row_sum_[1] = not_a_number(); }

  // Normalises, puts back what the pack pass took out, and stores. A row that saw no key stays zero.
  template <class T>
  __device__ void epilogue(const PackedChannels<D>& channels, const Params& p, const LaneRows& at) {
    float inverse[2], lse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float round_max = row ? __high2float(round_max_) : __low2float(round_max_);
      const float log2_sum = fmaf(round_max, 1 / kOctave, __log2f(row_sum_[row] * (1 / Weights::kLargest)));
      inverse[row] = row_sum_[row] == 0 ? 0 : rcp_approx(row_sum_[row]);
      int mean_score = 0;
      ld_global_if(stores_lse(at, row), mean_score, row_start<int, float>(p.lse, at, row));
      lse[row] = fmaf(log2_sum, kLn2, __int_as_float(mean_score));
    }
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      const float2 scales = __ldg(reinterpret_cast<const float2*>(channels.value_scales) + i / 2 * 4 + quad_lane());
      acc_[2 * i] = acc_[2 * i] * inverse[i % 2] * scales.x;
      acc_[2 * i + 1] = acc_[2 * i + 1] * inverse[i % 2] * scales.y;
    }
    forward_epilogue<T>(acc_, lse, p, at);
  }

 private:
  // A round's scale lies at most so many octaves below the row's maximum, which keeps `acc_` finite.
  static constexpr float kDeepestRound = 32;

  float scale_[2];                          // takes an integer score times its keys' scale to an exponent
  half2 lane_maxima_[2];                    // this lane's largest exponents in the round, in even and odd columns
  half2 floor_ = __float2half2_rn(-65504);  // each row's running maximum, less kDeepestRound
  half2 round_max_ = floor_;                // each row's maximum in the latest round, whose weight is kLargest
  float correction_[2];                     // takes `acc_` and `row_sum_` to the latest round's scale
  float row_sum_[2];                        // the sum over the whole row, in each lane of the quad
  float acc_[D / 2] = {};
};
