// The running softmax of a lane's two rows, in base 2.
#pragma once
#include "fragments.cuh"

struct Softmax {
  // Weights may grow to 2^8 before the shift follows the maximum. Most steps then need no shuffle and no rescale.
  static constexpr float kSlack = 8;

  float scale;                        // positive
  float shift[2] = {-3e38f, -3e38f};  // finite, so that a row of hidden keys gives zeros and not NaN
  float total[2] = {};                // this lane's share
  float shrink[2];
  bool has_moved;

  // Turns scores into weights. If the shift `has_moved`, `rescale` must follow before they are added.
  template <int N>
  __device__ void weigh(float (&scores)[N]) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < N; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    const float top[2] = {fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])};
    has_moved = __any_sync(kAllLanes, fmaxf(top[0] * scale - shift[0], top[1] * scale - shift[1]) > kSlack);
    if (has_moved) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(shift[row], quad_max(top[row]) * scale);
        shrink[row] = exp2_approx(shift[row] - raised);
        shift[row] = raised, total[row] *= shrink[row];
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) total[i / 2 % 2] += scores[i] = exp2_approx(scores[i] * scale - shift[i / 2 % 2]);
  }

  // Brings the sum so far to the scale of the last weights.
  template <int M>
  __device__ void rescale(float (&sum)[M]) const {
#pragma unroll
    for (int i = 0; i < M; ++i) sum[i] *= shrink[i / 2 % 2];
  }

  // Divides `sum` by the denominator, and gives the denominator's natural log. A row with no key stays zero.
  template <int M>
  __device__ void finish(float (&sum)[M], float (&lse)[2]) const {
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float denominator = quad_sum(total[row]);
      inverse[row] = denominator == 0 ? 0 : __fdividef(1, denominator);
      lse[row] = (shift[row] + __log2f(denominator)) * kLn2;
    }
#pragma unroll
    for (int i = 0; i < M; ++i) sum[i] *= inverse[i / 2 % 2];
  }
};
