// The parameters, the prologue and the epilogue of the block-sparse forward, which are the same on every chip.
#pragma once
#include "block_sparse/schedule.cuh"
#include "block_sparse/softmax.cuh"

// out = attention + gate * coarse
struct Params {
  Rows q, out, lse;
  Rows gate;     // if null, `gate_number` is the gate of every element
  Rows coarse;   // one fp32 row for each query tile; if null, nothing is added
  Rows ungated;  // receives the attention alone, unless it is null
  float scale, gate_number;
  int is_ungated_fp32;
};

// The softmax needs a positive scale, so the scale's sign goes into q.
template <int N>
__device__ inline void load_queries(uint32_t (&q)[N], const Params& p, const LaneRows& at) {
  load_fragment(q, p.q, at);
#pragma unroll
  for (uint32_t& pair : q) pair ^= p.scale < 0 ? 0x80008000u : 0;
}

__device__ inline OnlineSoftmax softmax_of(const Params& p) {
  return OnlineSoftmax(fmaxf(fabsf(p.scale) * kLog2e, 1e-30f));
}

// Adds to a step's scores the biases of its summaries, of which lane i holds those of columns 2 i and 2 i + 1.
__device__ inline void add_biases(float (&scores)[32], float2 biases, const OnlineSoftmax& softmax) {
  const float pair[2] = {softmax.in_scores(biases.x), softmax.in_scores(biases.y)};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float bias = __shfl_sync(kAllLanes, pair[i % 2], i / 2 * 4 + quad_lane());
    scores[i / 2 * 4 + i % 2] += bias;
    scores[i / 2 * 4 + i % 2 + 2] += bias;
  }
}

template <class T, int N>
__device__ void add_gated_coarse(float (&acc)[N], const Params& p, const LaneRows& at) {
  uint32_t gates[N / 2] = {};
  if (p.gate.data) load_fragment(gates, p.gate, at);
  const float2* coarse = reinterpret_cast<const float2*>(p.coarse.at<float>(at.batch, at.tile, at.head)) + quad_lane();
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float2 gate = p.gate.data ? unpack<T>(gates[i]) : float2{p.gate_number, p.gate_number};
    const float2 term = __ldg(coarse + i / 2 * 4);
    acc[2 * i] += gate.x * term.x;
    acc[2 * i + 1] += gate.y * term.y;
  }
}

__device__ inline bool stores_lse(const RowPair& at, int row) { return at.tokens[row] >= 0 && quad_lane() == 0; }

// Stores the lse, the ungated output and the output, from what OnlineSoftmax::finalize gave. The warp must have rows.
template <class T, int N>
__device__ inline void forward_epilogue(float (&acc)[N], const float (&lse)[2], const Params& p, const LaneRows& at) {
#pragma unroll
  for (int row = 0; row < 2; ++row)
    st_global_if(stores_lse(at, row), row_start<float, float>(p.lse, at, row), lse[row]);
  if (p.is_ungated_fp32) store_fragment_fp32(p.ungated, at, acc);
  else if (p.ungated.data) store_fragment<T>(p.ungated, at, acc);
  if (p.coarse.data) add_gated_coarse<T>(acc, p, at);
  store_fragment<T>(p.out, at, acc);
}
