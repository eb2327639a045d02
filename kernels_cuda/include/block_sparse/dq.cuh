// The parameters and the prologue of the block-sparse dq kernel, which are the same on every chip.
#pragma once
#include "block_sparse/backward.cuh"

struct Params {
  Rows q, d_out, out, lse;
  Rows row_max;  // if it is given, the kernel writes all four statistics, and otherwise the first two
  Gradient dq;
  float* stats;  // [batch * heads, 64 * groups, 2 or 4]
  float scale;
};

// The backward preprocess: gives the base-2 lse and delta = rowsum(d_out * out) of this lane's rows, and writes their
// statistics for the dk/dv kernel.
template <class T, int N>
__device__ void row_statistics(float (&lse)[2], float (&delta)[2], const uint32_t (&d_out)[N], const Schedule& schedule,
                               const Params& p, const LaneRows& at) {
  uint32_t out[N];
  load_fragment(out, p.out, at);
  delta[0] = delta[1] = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float2 a = unpack<T>(d_out[i]);
    const float2 b = unpack<T>(out[i]);
    delta[i % 2] += a.x * b.x + a.y * b.y;
  }

  const int width = p.row_max.data ? 4 : 2;
  float* stats = p.stats + int64_t(at.batch * schedule.heads + at.head) * 64 * schedule.groups * width;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    // Padding, and a query that saw no key, get an infinite lse, which makes all their weights zero.
    const int token = max(at.tokens[row], 0);
    const float natural_lse = *p.lse.at<float>(at.batch, token, at.head);
    const float row_max = p.row_max.data ? *p.row_max.at<float>(at.batch, token, at.head) : natural_lse;
    const bool is_empty = at.tokens[row] < 0 || natural_lse == -infinity();
    lse[row] = is_empty ? infinity() : natural_lse * kLog2e;
    delta[row] = quad_sum(delta[row]);

    // Each lane of the quad writes one of the row's statistics.
    const Stat mine = Stat(quad_lane());
    const float sum = exp2_approx((mine == kInverseSum ? row_max - natural_lse : natural_lse - row_max) * kLog2e);
    const float value = mine == kLse ? lse[row] : mine == kMinusDelta ? -delta[row] : sum;
    st_global_if(mine < width, &stat(stats, width, at.slot + 8 * row, mine), value);
  }
}
