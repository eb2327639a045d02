// From the warps' shares of a row tile's scores to its weights. Each warp takes one row, and each lane four keys of
// the first 128 and one of the tail. The recurrence's groups of 64 are thus the two half warps and the tail.
#pragma once
#include "params.cuh"

struct Shares {
  float4 runs[kWarps][kRows][kLanes + 1];  // padded against bank conflicts
  float tail[kWarps][2 * kLanes];

  __device__ void store_run(int run, const float (&a)[4], const float (&b)[4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      runs[threadIdx.x / kLanes][2 * quad_lane() + i][8 * run + lane_index() / 4] = {a[i], a[i + 2], b[i], b[i + 2]};
  }

  __device__ void store_tail(const float (&a)[4]) { reinterpret_cast<float2*>(tail)[threadIdx.x] = {a[0], a[1]}; }
};

// What the sums of a row are multiplied by before the second and the third group, and what divides them at last.
struct alignas(16) Factors {
  float shrinks[2], total, inverse;

  // The second step makes it a correctly rounded division.
  __device__ float divide(float sum) const {
    const float estimate = sum * inverse;
    return fmaf(fmaf(-estimate, total, sum), inverse, estimate);
  }
};

// Of a row tile, in 16-bit pairs. A tail key has a pair to itself.
struct Weights {
  uint2 runs[kRuns][kRows][8];
  uint32_t tail[kRows][8];
  Factors factors[kRows];
};

struct RowSoftmax {
  float s[5], weights[5];
  float first, second, third;  // the maximum after each group
  Factors factors;

  // `visible` has a bit for each of this lane's five keys.
  __device__ RowSoftmax(const Shares& shares, float scale, uint32_t visible) {
    const int row = threadIdx.x / kLanes, lane = lane_index();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 run = shares.runs[warp][row][lane];
      const float share[5] = {run.x, run.y, run.z, run.w, shares.tail[warp][lane % 8 * kRows + row]};
#pragma unroll
      for (int i = 0; i < 5; ++i) s[i] = warp ? s[i] + share[i] : share[i];
    }
#pragma unroll
    for (int i = 0; i < 5; ++i) s[i] = visible >> i & 1 ? __fmul_rn(s[i], scale) : -infinity();

    float own = fmaxf(fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3])), kNoKey), tail = s[4];
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, distance));
      if (distance < 8) tail = fmaxf(tail, __shfl_xor_sync(kAllLanes, tail, distance));
    }
    const float other = __shfl_xor_sync(kAllLanes, own, 16);
    first = lane < 16 ? own : other, second = fmaxf(own, other), third = fmaxf(second, tail);
  }

  // `sink` is to base 2.
  __device__ void weigh(float sink) {
    const int lane = lane_index();
    const float top = lane < 16 ? first : second;
#pragma unroll
    for (int i = 0; i < 5; ++i) weights[i] = exp2_approx(s[i] - (i < 4 ? top : third));

    float total = ((weights[0] + weights[1]) + (weights[2] + weights[3])) * exp2_approx(top - third);
    total = __fadd_rn(total, lane < 8 ? weights[4] : 0);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);
    total += exp2_approx(sink - third > 127 ? 127 : sink - third);  // `divide` needs it finite
    factors = {{exp2_approx(first - second), exp2_approx(second - third)}, total, __fdividef(1, total)};
  }

  // Lanes that share an address hold the same value.
  template <class T>
  __device__ void store(Weights& to) const {
    const int row = threadIdx.x / kLanes, lane = lane_index();
    to.runs[lane / 8][row][lane % 8] = {pack<T>(weights[0], weights[1]), pack<T>(weights[2], weights[3])};
    to.tail[row][lane % 8] = pack<T>(weights[4], 0);
    to.factors[row] = factors;
  }
};
