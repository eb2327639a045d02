// dq of block-sparse attention. The kernel also writes each query's statistics for the dk/dv kernels.
//
// A persistent, warp-specialised block owns 128 queries of one head at a time: 64 to a consumer warpgroup, with q,
// d_out and dq in registers. Shared memory is a pipeline of key and value tiles. L2 and the tensor cores bound it
// about equally. The backward's two kernels do seven matmuls where a single one would do five, but that one would have
// to add dq in fp32 through L2, which is slower still and not deterministic.
#include "block_sparse/dq.cuh"
#include "pair_kernel.cuh"
#include "streams.cuh"

constexpr int kStages = 7;
enum StreamedTensor { kKeys, kValues };

template <class T, int D, class Pipeline>
__device__ void dq_work_tile(PairConsumer<Pipeline>& consumer, int work_index, const Schedule& schedule,
                             const Params& p) {
  // Load q and d_out, and compute their rows' statistics.
  const LaneRows at = LaneRows::of(schedule, work_index);
  uint32_t q[D / 4], d_out[D / 4];
  float lse[2], delta[2];
  load_fragment(q, p.q, at);
  load_fragment(d_out, p.d_out, at);
  row_statistics<T>(lse, delta, d_out, schedule, p, at);
  wgmma::fence_operand(q);
  wgmma::fence_operand(d_out);

  const float scale_log2 = p.scale * kLog2e;
  float dq[D / 2] = {};
  while (consumer.wait_step()) {
    float weights[32], d_weights[32];
    uint32_t d_scores[16];

    // At this head size all three matmuls have one shape, which exposes the fault that `rewrite_operand` avoids.
    if constexpr (D == 64) {
      const uint32_t zero = schedule.work_tiles >> 31;
      wgmma::rewrite_operand(q, zero);
      wgmma::rewrite_operand(d_out, zero);
    }

    // Issue the scores, q · kᵀ, and d_weights = d_out · vᵀ.
    wgmma::gemm_nt<T>(weights, q, consumer.tile(kKeys));
    wgmma::gemm_nt<T>(d_weights, d_out, consumer.tile(kValues));
    consumer.read_info();

    // Recompute the weights from the scores while the second matmul is in flight.
    wgmma::wait_group<1>(weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = exp2_approx(weights[i] * scale_log2 - lse[i / 2 % 2]);
    consumer.apply_mask(weights, 0);

    // Compute d_scores = weights * (d_weights - delta).
    wgmma::wait_group(d_weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] *= d_weights[i] - delta[i / 2 % 2];
    pack_fragment<T>(d_scores, weights);

    // Add d_scores · k to dq, and release the stage.
    wgmma::gemm_nn<T>(dq, d_scores, consumer.tile(kKeys));
    wgmma::wait_group(dq);
    consumer.release(consumer.current);
  }
  if (at.tile >= 0) p.dq.store<T>(dq, p.scale, at);
}

template <class T, int D>
__device__ void sparse_dq(const Streams& streams, const Schedule& schedule, const Params& params) {
  const auto consume = [&](auto& consumer, int work_index) {
    dq_work_tile<T, D>(consumer, work_index, schedule, params);
  };
  auto& pipeline = shared_memory<PairPipeline<TilePair<D>, kStages>>();
  run_warp_specialized(pipeline, schedule, streams, consume, params.q, params.d_out, params.out);
}

TW_SPARSE_KERNELS(sparse_dq)
