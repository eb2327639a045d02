// The block-sparse backward's dq on `mma.sync`. It also writes the rows' statistics for the dk/dv kernel.
//
// A block owns 64 queries, whose q, d_out and dq stay in registers. The keys that they select stream through shared
// memory with their values. As in the dk/dv kernel, shared memory's bandwidth bounds it at head size 128.
#define TW_SHORT_OF_REGISTERS  // see fragments.cuh
#include "block_sparse/dq.cuh"
#include "pipeline.cuh"

enum StreamedTensor { kKeys, kValues };

template <class T, int D, class Config>
__device__ void dq(const Streams& streams, const Schedule& schedule, const Params& p) {
  constexpr int kHeld = Config::kHeld;
  constexpr int N = Config::kAtOnce / 2;  // a lane's scores in each quarter
  Pipeline<D, Config> pipeline(streams, schedule);

  // Load q and d_out, and compute their rows' statistics.
  uint32_t q[kHeld][D / 4], d_out[kHeld][D / 4];
  float lse[kHeld][2], delta[kHeld][2];
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const LaneRows at = pipeline.rows(held);
    load_fragment(q[held], p.q, at);
    load_fragment(d_out[held], p.d_out, at);
    row_statistics<T>(lse[held], delta[held], d_out[held], schedule, p, at);
  }

  const float scale_log2 = p.scale * kLog2e;
  float acc[kHeld][D / 2] = {};
  pipeline.run([&](const Stage<D>& stage, const uint32_t (&visible)[kHeld], bool is_masked) {
#pragma unroll
    for (int first = 0; first < kStep; first += Config::kAtOnce) {
      // Compute the scores, q · kᵀ, and d_weights = d_out · vᵀ.
      float weights[kHeld][N] = {}, d_weights[kHeld][N] = {};
      gemm_nt<T>(weights, q, stage.tiles[kKeys], first);
      gemm_nt<T>(d_weights, d_out, stage.tiles[kValues], first);

      // Recompute the weights, and from them d_scores = weights * (d_weights - delta).
      uint32_t d_scores[kHeld][N / 2];
#pragma unroll
      for (int held = 0; held < kHeld; ++held) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          weights[held][i] = exp2_approx(weights[held][i] * scale_log2 - lse[held][i / 2 % 2]);
        if (is_masked) apply_mask(weights[held], visible[held] >> first, 0);
#pragma unroll
        for (int i = 0; i < N; ++i) weights[held][i] *= d_weights[held][i] - delta[held][i / 2 % 2];
        pack_fragment<T>(d_scores[held], weights[held]);
      }

      // Add d_scores · k to dq.
      gemm_nn<T>(acc, d_scores, stage.tiles[kKeys], first);
    }
  });

#pragma unroll
  for (int held = 0; held < kHeld; ++held)
    if (const LaneRows at = pipeline.rows(held); at.tile >= 0) p.dq.store<T>(acc[held], p.scale, at);
}

TW_PORTABLE_KERNELS(portable_dq, dq, 64, 2, 16, 4)
TW_PORTABLE_KERNELS(portable_dq, dq, 128, 1, 32, 2, true)
