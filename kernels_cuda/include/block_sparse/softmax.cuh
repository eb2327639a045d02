// The online softmax of a lane's two rows, in base 2, with lazy rescaling.
//
// Any shift near a row's maximum serves as well as the maximum. So a step first tries the row_max that it finds, and
// looks for new maxima and rescales only if its weights come out too large. After a work tile's first step that is
// rare.
#pragma once
#include "numbers.cuh"
#include "warps.cuh"

class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float positive_scale_log2) : scale_(positive_scale_log2) {}

  // Turns one step's scores into unnormalised weights, and keeps `acc` on their scale. It calls `wait_for_acc` before
  // it touches `acc`, to which an asynchronous matmul may still be adding.
  template <int N, int M, class Wait>
  __device__ void update(float (&weights)[N], const float (&scores)[N], float (&acc)[M], Wait wait_for_acc) {
    float2 step_sum = exponentiate(weights, scores);
    if (__builtin_expect(__any_sync(kAllLanes, fmaxf(step_sum.x, step_sum.y) > kMaxStepSum), false)) {
      wait_for_acc();
      rescale(scores, acc);
      step_sum = exponentiate(weights, scores);
    }
    row_sum_[0] += step_sum.x;
    row_sum_[1] += step_sum.y;
  }

  // Divides `acc` by the row sums, and gives each row's natural log-sum-exp. A row that saw no key stays zero.
  template <int M>
  __device__ void finalize(float (&acc)[M], float (&lse)[2]) const {
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float denominator = quad_sum(row_sum_[row]);
      inverse[row] = denominator == 0 ? 0 : __fdividef(1, denominator);
      lse[row] = (row_max_[row] + __log2f(denominator)) * kLn2;
    }
#pragma unroll
    for (int i = 0; i < M; ++i) acc[i] *= inverse[i / 2 % 2];
  }

 private:
  // A lane's weights of one row may add up to this in one step, which keeps each of them far inside fp16's range.
  static constexpr float kMaxStepSum = 1024;

  const float scale_;
  float row_max_[2] = {kNoKey, kNoKey};  // the largest scaled score at the last rescale; later ones may exceed it
  float row_sum_[2] = {};                // this lane's share of the quad's sum

  // Computes the weights relative to row_max, and returns this lane's sum of them for each row.
  template <int N>
  __device__ float2 exponentiate(float (&weights)[N], const float (&scores)[N]) const {
    float step_sum[2] = {-0.f, -0.f};  // the compiler drops an addition to -0, but not one to +0
#pragma unroll
    for (int i = 0; i < N; ++i) {
      weights[i] = exp2_approx(fmaf(scores[i], scale_, -row_max_[i / 2 % 2]));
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
      const float new_max = fmaxf(row_max_[row], quad_max(step_max[row]) * scale_);
      correction[row] = exp2_approx(row_max_[row] - new_max);
      row_max_[row] = new_max;
      row_sum_[row] *= correction[row];
    }
#pragma unroll
    for (int i = 0; i < M; ++i) acc[i] *= correction[i / 2 % 2];
  }
};
