// Turns the warps' partial scores of a row tile into its probabilities.
//
// The result is that of an online softmax over three groups of keys: the first 64, the second 64 and the tail. Each
// group's probabilities are relative to the running maximum after it, and are rounded to 16 bits as such. Each warp
// takes one row, and each lane four keys of the first 128 and one of the tail, so the first two groups are half warps.
#pragma once
#include "params.cuh"

// Each warp's scores of one row tile, summed over its own channels only. They lie in shared memory.
struct PartialScores {
  float4 runs[kWarps][kRows][kLanes + 1];  // padded against bank conflicts
  float tail[kWarps][2 * kLanes];

  __device__ void store_run(int run, const float (&a)[4], const float (&b)[4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      runs[threadIdx.x / kLanes][2 * quad_lane() + i][8 * run + lane_index() / 4] = {a[i], a[i + 2], b[i], b[i + 2]};
  }

  __device__ void store_tail(const float (&a)[4]) { reinterpret_cast<float2*>(tail)[threadIdx.x] = {a[0], a[1]}; }
};

struct alignas(16) RowStats {
  float rescale[2];  // multiplies acc before the second and the third group
  float row_sum, inverse_sum;

  // Returns acc / row_sum. The second step makes it a correctly rounded division.
  __device__ float normalise(float acc) const {
    const float estimate = acc * inverse_sum;
    return fmaf(fmaf(-estimate, row_sum, acc), inverse_sum, estimate);
  }
};

// The probabilities of one row tile, in shared memory, as 16-bit pairs. A tail key has a pair to itself.
struct Probs {
  uint2 runs[kRuns][kRows][8];
  uint32_t tail[kRows][8];
  RowStats stats[kRows];
};

struct RowSoftmax {
  float scores[5], probs[5];  // the last of each belongs to the tail
  float row_max[3];           // the running maximum after each group
  RowStats stats;

  // `visible` has a bit for each of this lane's five keys.
  __device__ RowSoftmax(const PartialScores& partial, float scale, uint32_t visible) {
    const int row = threadIdx.x / kLanes;
    const int lane = lane_index();
    // Add up the warps' partial scores.
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 run = partial.runs[warp][row][lane];
      const float part[5] = {run.x, run.y, run.z, run.w, partial.tail[warp][lane % 8 * kRows + row]};
#pragma unroll
      for (int i = 0; i < 5; ++i) scores[i] = warp ? scores[i] + part[i] : part[i];
    }

    // Scale and mask. __fmul_rn keeps the product from being fused into the subtraction of row_max.
#pragma unroll
    for (int i = 0; i < 5; ++i) scores[i] = visible >> i & 1 ? __fmul_rn(scores[i], scale) : -infinity();

    // Find each group's maximum.
    float half_max = fmaxf(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), kNoKey);
    float tail_max = scores[4];
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      half_max = fmaxf(half_max, __shfl_xor_sync(kAllLanes, half_max, distance));
      if (distance < 8) tail_max = fmaxf(tail_max, __shfl_xor_sync(kAllLanes, tail_max, distance));
    }
    const float other_half_max = __shfl_xor_sync(kAllLanes, half_max, 16);
    row_max[0] = lane < 16 ? half_max : other_half_max;
    row_max[1] = fmaxf(half_max, other_half_max);
    row_max[2] = fmaxf(row_max[1], tail_max);
  }

  // Computes the probabilities and their sum. `sink` is to base 2.
  __device__ void exponentiate(float sink) {
    const int lane = lane_index();
    const float group_max = lane < 16 ? row_max[0] : row_max[1];
#pragma unroll
    for (int i = 0; i < 5; ++i) probs[i] = exp2_approx(scores[i] - (i < 4 ? group_max : row_max[2]));

    float row_sum = ((probs[0] + probs[1]) + (probs[2] + probs[3])) * exp2_approx(group_max - row_max[2]);
    row_sum = __fadd_rn(row_sum, lane < 8 ? probs[4] : 0);
    row_sum = warp_sum(row_sum);
    row_sum += exp2_approx(sink - row_max[2] > 127 ? 127 : sink - row_max[2]);  // `normalise` needs it finite
    stats.rescale[0] = exp2_approx(row_max[0] - row_max[1]);
    stats.rescale[1] = exp2_approx(row_max[1] - row_max[2]);
    stats.row_sum = row_sum;
    stats.inverse_sum = __fdividef(1, row_sum);
  }

  // Lanes that store to the same address hold the same value.
  template <class T>
  __device__ void store(Probs& to) const {
    const int row = threadIdx.x / kLanes;
    const int lane = lane_index();
    to.runs[lane / 8][row][lane % 8] = {pack<T>(probs[0], probs[1]), pack<T>(probs[2], probs[3])};
    to.tail[row][lane % 8] = pack<T>(probs[4], 0);
    to.stats[row] = stats;
  }
};
