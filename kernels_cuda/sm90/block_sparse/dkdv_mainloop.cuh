// The main loop of the two dk/dv kernels, dkdv.cu and ../qat/dkdv.cu. It runs over the transposed mask.
//
// Each consumer warpgroup owns 64 keys, with their dk and dv in registers. Shared memory holds their k and v, and a
// pipeline of q, d_out and the statistics that dq.cu wrote. Scores are computed transposed, so that they feed the next
// matmul from registers.
//
// The kernels differ in how a step ends, which is their `Update`. It has
//   kStages, kStats  the depth of the pipeline, and the number of statistics for each query;
//   a constructor    from the lane's valid keys;
//   accumulate<T>    which adds a step to dk and dv. It is called while the matmul of `d_weights` is still in flight,
//                    and must wait for every matmul before it returns.
#pragma once
#include "block_sparse/dkdv.cuh"
#include "pair_kernel.cuh"
#include "streams.cuh"

enum StreamedTensor { kQueries, kOutputGradients };

template <int D, class Update>
struct SharedStorage {
  SharedTile<D> keys[kPair], values[kPair];
  PairPipeline<TilePair<D>, Update::kStages, Update::kStats> pipeline;
};

template <class T, int D, class Update, class Pipeline>
__device__ void dkdv_work_tile(PairConsumer<Pipeline>& consumer, int work_index, SharedStorage<D, Update>& shared,
                               const Schedule& schedule, const Params& p) {
  // Once all four warps have left the previous work tile, copy k and v to shared memory.
  const int warpgroup = warp_index() / 4;
  SharedTile<D>& k = shared.keys[warpgroup];
  SharedTile<D>& v = shared.values[warpgroup];
  RowPair keys = valid_keys(p, LaneRows::of(schedule, work_index));
  sync_warpgroup(warpgroup);
  load_tile(k, p.k, keys);
  load_tile(v, p.v, keys);
  fence_proxy_async();
  sync_warpgroup(warpgroup);

  const Update update(keys);
  const float scale_log2 = p.scale * kLog2e;
  float dk[D / 2] = {};
  float dv[D / 2] = {};
  while (consumer.wait_step()) {
    float weights[32], d_weights[32], lse[16];

    // Issue the scores, k · qᵀ, and d_weights = v · d_outᵀ - delta.
    load_minus_delta(d_weights, consumer.stats());
    wgmma::fence_operand(d_weights);
    wgmma::gemm_nt<T>(weights, k, consumer.tile(kQueries));
    wgmma::gemm_nt<T, true>(d_weights, v, consumer.tile(kOutputGradients));
    consumer.read_info();
    load_lse(lse, consumer.stats());

    // Recompute the weights from the scores while the second matmul is in flight.
    wgmma::wait_group<1>(weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = exp2_approx(weights[i] * scale_log2 - lse[i / 4 * 2 + i % 2]);
    consumer.apply_mask(weights, 0);

    // Add the step to dk and dv, and release the stage.
    update.template accumulate<T>(dk, dv, weights, d_weights, consumer);
    consumer.release(consumer.current);
  }

  // Look the rows up again, since the loop has no registers to keep them in, and store.
  const LaneRows at = LaneRows::recomputed(schedule, work_index);
  if (at.tile < 0) return;
  keys = valid_keys(p, at);
  dkdv_epilogue<T>(dk, dv, p, at, keys);
}

template <class T, int D, class Update>
__device__ void run_dkdv(const Streams& streams, const Schedule& schedule, const Params& params) {
  auto& shared = shared_memory<SharedStorage<D, Update>>();
  const auto consume = [&](auto& consumer, int work_index) {
    dkdv_work_tile<T>(consumer, work_index, shared, schedule, params);
  };
  run_warp_specialized(shared.pipeline, schedule, streams, consume, params.k, params.v);
}
