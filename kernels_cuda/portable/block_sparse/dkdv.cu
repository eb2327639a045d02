// The block-sparse backward's dk and dv on `mma.sync`, with the dq kernel's statistics. It uses no atomics.
//
// A block owns 64 keys, whose k, v, dk and dv stay in registers. The queries that select them stream through shared
// memory with their d_out and statistics. At head size 128 a warp has room for 16 keys only, so each `ldmatrix` feeds
// two `mma`, and shared memory's bandwidth bounds the kernel.
#define TW_SHORT_OF_REGISTERS  // see fragments.cuh
#include "block_sparse/dkdv.cuh"
#include "pipeline.cuh"

enum StreamedTensor { kQueries, kOutputGradients };

template <class T, int D, class Config>
__device__ void dkdv(const Streams& streams, const Schedule& schedule, const Params& p) {
  constexpr int kHeld = Config::kHeld;
  constexpr int N = Config::kAtOnce / 2;  // a lane's scores in each quarter
  Pipeline<D, Config, Extra::kStats> pipeline(streams, schedule);

  uint32_t k[kHeld][D / 4], v[kHeld][D / 4];
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const RowPair keys = valid_keys(p, pipeline.rows(held));
    load_fragment(k[held], p.k, keys);
    load_fragment(v[held], p.v, keys);
  }

  const float scale_log2 = p.scale * kLog2e;
  float dk[kHeld][D / 2] = {}, dv[kHeld][D / 2] = {};
  pipeline.run([&](const Stage<D>& stage, const uint32_t (&visible)[kHeld], bool is_masked) {
#pragma unroll
    for (int first = 0; first < kStep; first += Config::kAtOnce) {
      const auto& stats = reinterpret_cast<const float2(&)[N][2]>(stage.stats[first / 2]);

      // Compute the scores, k · qᵀ, and d_weights = v · d_outᵀ - delta.
      float weights[kHeld][N] = {}, d_weights[kHeld][N], lse[N / 2];
#pragma unroll
      for (int held = 0; held < kHeld; ++held) load_minus_delta(d_weights[held], stats);
      gemm_nt<T>(weights, k, stage.tiles[kQueries], first);
      gemm_nt<T>(d_weights, v, stage.tiles[kOutputGradients], first);
      load_lse(lse, stats);

      // Recompute the weights, and from them d_scores = weights * d_weights.
      uint32_t packed_weights[kHeld][N / 2], d_scores[kHeld][N / 2];
#pragma unroll
      for (int held = 0; held < kHeld; ++held) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          weights[held][i] = exp2_approx(weights[held][i] * scale_log2 - lse[i / 4 * 2 + i % 2]);
        if (is_masked) apply_mask(weights[held], visible[held] >> first, 0);
        pack_fragment<T>(packed_weights[held], weights[held]);
#pragma unroll
        for (int i = 0; i < N; ++i) weights[held][i] *= d_weights[held][i];
        pack_fragment<T>(d_scores[held], weights[held]);
      }

      // Add weights · d_out to dv, and d_scores · q to dk.
      gemm_nn<T>(dv, packed_weights, stage.tiles[kOutputGradients], first);
      gemm_nn<T>(dk, d_scores, stage.tiles[kQueries], first);
    }
  });

#pragma unroll
  for (int held = 0; held < kHeld; ++held)
    if (const LaneRows at = pipeline.rows(held); at.tile >= 0)
      dkdv_epilogue<T>(dk[held], dv[held], p, at, valid_keys(p, at));
}

TW_PORTABLE_KERNELS(portable_dkdv, dkdv, 64, 1, 32, 3)
TW_PORTABLE_KERNELS(portable_dkdv, dkdv, 128, 1, 16, 2)
