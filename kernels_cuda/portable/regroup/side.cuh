// What the kernels that regroup tokens by content agree on. docs/kernels.md explains the steps:
//
//   basis.cu      finds the 16 directions in which a head's queries, and its keys, most change its scores
//   project.cu    turns each token into 16 bytes, its features along those directions
//   split.cu      halves every run of blocks along the axis on which its features spread, once for each level of a tree
//   summarize.cu  takes the means of the finished blocks
//
// In this folder a block is 64 slots of a table, which attention then takes as a tile. CUDA's is a thread block.
#pragma once
#include "rows.cuh"
#include "warps.cuh"

constexpr int kBlock = 64;  // slots
constexpr int kFeatures = 16;

// A head has a table of slots, each with a token or -1. The prefix and then the suffix fill it from `first_exact` on,
// and the ordinary tokens, the only ones that are regrouped, from `first_ordinary` on. All three numbers are
// multiples of kBlock.
struct Slots {
  int first_exact, first_ordinary, count;
};

// The queries or the keys.
struct Side {
  Rows x;
  const bool* key_mask;  // or null
  int64_t mask_batch, mask_token;
  int heads, tokens, prefix, suffix;

  __device__ int ordinary_tokens() const { return tokens - prefix - suffix; }
  __device__ bool is_visible(int batch, int token) const {
    return !key_mask || key_mask[batch * mask_batch + token * mask_token];
  }
};

// Feature i of a row x is x · directions[i] + offsets[i], rounded to an unsigned byte.
template <int D>
struct Basis {
  uint4 directions[kFeatures][D / 8];  // in the rows' own type
  float offsets[kFeatures];
};
