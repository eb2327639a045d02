// How a key tile that a query does not select still enters its softmax: as one key, its mean, called its summary.
//
// Summaries are keys like any others, in the first streamed groups, and every query tile selects those groups. They
// differ only in a bias on their scores: the logarithm of the key tile's size, or -inf if that tile is selected and so
// counts key by key. Every kernel but trio_forward.cu relies on their being a work tile's first steps.
#pragma once
#include "block_sparse/schedule.cuh"

// The biases for the queries of one tile.
class SummaryBiases {
 public:
  SummaryBiases() = default;
  __device__ SummaryBiases(const Schedule& s, int batch, int head, int tile)
      : bits_(s.bits + (int64_t(batch * s.mask_batch + head * s.mask_head) * s.rows + max(tile, 0)) * s.words),
        log_sizes_(s.log_sizes + int64_t(batch) * s.slots) {}

  // Returns a summary's bias in nats. The summaries that fill up the last group have the size 0, and no tile.
  __device__ float of(const Schedule& s, int summary) const {
    const uint32_t tile = s.first_summarized + summary;
    const uint32_t word = __ldg(bits_ + min(tile / 32, s.words - 1));
    const float log_size = __ldg(log_sizes_ + summary);
    return word >> tile % 32 & 1 ? -infinity() : log_size;
  }

  // Returns, in lane i, the biases of a group's summaries 2 i and 2 i + 1.
  __device__ float2 of_group(const Schedule& s, int group) const {
    return {of(s, 64 * group + 2 * lane_index()), of(s, 64 * group + 2 * lane_index() + 1)};
  }

 private:
  const uint32_t* bits_;
  const float* log_sizes_;
};
