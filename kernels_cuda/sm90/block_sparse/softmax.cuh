// The running softmax of a lane's two rows, in base 2.
//
// Any shift near the maximum serves as well as the maximum. So a step first tries the shift that it finds, and looks
// for maxima only if its weights come out too large. After an item's first step that is rare.
#pragma once
#include "numbers.cuh"
#include "warps.cuh"

class Softmax {
 public:
  __device__ explicit Softmax(float positive_scale) : scale_(positive_scale) {}

  // Turns scores into weights, and keeps `sum` on their scale. It calls `settle` before it touches `sum`.
  template <int N, int M, class Settle>
  __device__ void weigh(float (&weights)[N], const float (&scores)[N], float (&sum)[M], Settle settle) {
    float2 added = exponentiate(weights, scores);
    if (__builtin_expect(__any_sync(kAllLanes, fmaxf(added.x, added.y) > kLargest), false)) {
      settle();
      follow_maximum(scores, sum);
      added = exponentiate(weights, scores);
    }
    total_[0] += added.x, total_[1] += added.y;
  }

  // Divides `sum` by the denominator, and gives the denominator's natural log. A row with no key stays zero.
  template <int M>
  __device__ void finish(float (&sum)[M], float (&lse)[2]) const {
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float denominator = quad_sum(total_[row]);
      inverse[row] = denominator == 0 ? 0 : __fdividef(1, denominator);
      lse[row] = (shift_[row] + __log2f(denominator)) * kLn2;
    }
#pragma unroll
    for (int i = 0; i < M; ++i) sum[i] *= inverse[i / 2 % 2];
  }

 private:
  static constexpr float kLargest = 1024;  // of a lane's sum of weights in one step: far inside fp16

  const float scale_;
  float shift_[2] = {kNoKey, kNoKey};
  float total_[2] = {};  // this lane's share

  template <int N>
  __device__ float2 exponentiate(float (&weights)[N], const float (&scores)[N]) const {
    float added[2] = {-0.f, -0.f};  // adding to -0 folds away
#pragma unroll
    for (int i = 0; i < N; ++i)
      added[i / 2 % 2] += weights[i] = exp2_approx(fmaf(scores[i], scale_, -shift_[i / 2 % 2]));
    return {added[0], added[1]};
  }

  template <int N, int M>
  __device__ void follow_maximum(const float (&scores)[N], float (&sum)[M]) {
    float top[2] = {scores[0], scores[2]}, shrink[2];
#pragma unroll
    for (int i = 1; i < N; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(shift_[row], quad_max(top[row]) * scale_);
      shrink[row] = exp2_approx(shift_[row] - raised);
      shift_[row] = raised, total_[row] *= shrink[row];
    }
#pragma unroll
    for (int i = 0; i < M; ++i) sum[i] *= shrink[i / 2 % 2];
  }
};
