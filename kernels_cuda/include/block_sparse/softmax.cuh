// The online softmax of a lane's two rows, in base 2, with lazy rescaling.
//
// Any shift near a row's maximum serves as well as the maximum. So a step first tries the row_max that it finds, and
// looks for new maxima and rescales only if its weights come out too large. After a work tile's first step that is
// rare. That slower path subtracts before it scales, so a row's largest weight is exactly 1 however large its score.
#pragma once
#include "numbers.cuh"
#include "warps.cuh"

class OnlineSoftmax {
 public:
  OnlineSoftmax() = default;
  __device__ explicit OnlineSoftmax(float positive_scale_log2) : scale_(positive_scale_log2) {}

  // Turns one step's scores into unnormalised weights, and keeps `acc` on their scale. It calls `wait_for_acc` before
  // it touches `acc`, to which an asynchronous matmul may still be adding.
  template <int N, int M, class Wait>
  __device__ void update(float (&weights)[N], const float (&scores)[N], float (&acc)[M], Wait wait_for_acc) {
    update(weights, scores, acc, wait_for_acc, [] {});
  }

  // Does the same, and calls `use_weights` each time that it has computed them. The first call comes before the vote,
  // so that a matmul can follow the vote at once.
  template <int N, int M, class Wait, class Use>
  __device__ void update(float (&weights)[N], const float (&scores)[N], float (&acc)[M], Wait wait_for_acc,
                         Use use_weights) {
    float2 step_sum = try_step(weights, scores);
    use_weights();
    if (__builtin_expect(needs_rescale(fmaxf(step_sum.x, step_sum.y)), false)) {
      wait_for_acc();
      step_sum = redo_step(weights, scores, acc);
      use_weights();
    }
    end_step(step_sum);
  }

  // The parts of `update`, for a warp that holds several fragments and votes once for all. The first and the third
  // return this lane's sum of the weights for each row.
  template <int N>
  __device__ float2 try_step(float (&weights)[N], const float (&scores)[N]) const {
    return exponentiate(weights, scores, [&](float score, int row) { return fmaf(score, scale_, -shift_[row]); });
  }

  static __device__ bool needs_rescale(float largest_sum) { return __any_sync(kAllLanes, largest_sum > kMaxStepSum); }

  template <int N, int M>
  __device__ float2 redo_step(float (&weights)[N], const float (&scores)[N], float (&acc)[M]) {
    rescale(scores, acc);
    return exponentiate(weights, scores, [&](float score, int row) { return (score - row_max_[row]) * scale_; });
  }

  __device__ void end_step(float2 step_sum) {
    row_sum_[0] += step_sum.x;
    row_sum_[1] += step_sum.y;
  }

  // Returns what must be added to a score to add so many nats to its exponent.
  __device__ float in_scores(float nats) const { return nats * (kLog2e * rcp_approx(scale_)); }

  // Makes both rows' results NaN.
  __device__ void poison() { row_sum_[0] = row_sum_[1] = not_a_number(); }

  // Divides `acc` by the row sums, and gives each row's natural log-sum-exp. A row that saw no key stays zero.
  template <int M>
  __device__ void finalize(float (&acc)[M], float (&lse)[2]) const {
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float denominator = quad_sum(row_sum_[row]);
      inverse[row] = denominator == 0 ? 0 : __fdividef(1, denominator);
      lse[row] = fmaf(row_max_[row], scale_, __log2f(denominator)) * kLn2;
    }
#pragma unroll
    for (int i = 0; i < M; ++i) acc[i] *= inverse[i / 2 % 2];
  }

 private:
  // A lane's weights of one row may add up to this in one step, which keeps each of them far inside fp16's range.
  static constexpr float kMaxStepSum = 1024;

  float scale_;
  float row_max_[2] = {kNoKey, kNoKey};  // the largest score at the last rescale; later ones may exceed it
  float shift_[2] = {kNoKey, kNoKey};    // row_max * scale, or kNoKey, which sends every step down the slower path
  float row_sum_[2] = {};                // this lane's share of the quad's sum

  // Computes the weights relative to row_max, and returns this lane's sum of them for each row.
  template <int N, class Exponent>
  static __device__ float2 exponentiate(float (&weights)[N], const float (&scores)[N], Exponent exponent) {
    float step_sum[2] = {-0.f, -0.f};  // the compiler drops an addition to -0, but not one to +0
#pragma unroll
    for (int i = 0; i < N; ++i) {
      weights[i] = exp2_approx(exponent(scores[i], i / 2 % 2));
      step_sum[i / 2 % 2] += weights[i];
    }
    return {step_sum[0], step_sum[1]};
  }

  // Raises row_max to this step's maximum, and shrinks row_sum and `acc` to match.
  template <int N, int M>
  __device__ void rescale(const float (&scores)[N], float (&acc)[M]) {
    float step_max[2] = {scores[0], scores[2]};
    float correction[2];
#pragma unroll
    for (int i = 1; i < N; ++i) step_max[i / 2 % 2] = fmaxf(step_max[i / 2 % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = fmaxf(row_max_[row], quad_max(step_max[row]));
      correction[row] = exp2_approx((row_max_[row] - new_max) * scale_);
      row_max_[row] = new_max;
      shift_[row] = fabsf(new_max * scale_) < kMaxFusedShift ? new_max * scale_ : kNoKey;
      row_sum_[row] *= correction[row];
    }
#pragma unroll
    for (int i = 0; i < M; ++i) acc[i] *= correction[i / 2 % 2];
  }
};
