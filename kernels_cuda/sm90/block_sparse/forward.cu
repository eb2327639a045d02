// Block-sparse attention, straight from raster order, plus the gated coarse row.
//
// A persistent, warp-specialised block owns 128 queries of one head at a time: 64 to a consumer warpgroup, with q and
// the output in registers. Shared memory is a pipeline of key and value tiles, which the producer fills by TMA.
// L2 and the chip's power limit bound it, so speed comes from loading less: no padding, and only one copy of a tile
// that both consumers select. A step's online softmax runs while the tensor cores add the step before it.
//
// It takes small launches, and tiles of 128 and 256, whose halves share every load. trio_forward.cu takes the rest.
#include "block_sparse/forward.cuh"
#include "block_sparse/summaries.cuh"
#include "pair_kernel.cuh"
#include "streams.cuh"

constexpr int kStages = 7;
enum StreamedTensor { kKeys, kValues };

template <class T, int D, class Pipeline>
__device__ void forward_work_tile(PairConsumer<Pipeline>& consumer, int work_index, const Schedule& schedule,
                                  const Params& p) {
  uint32_t q[D / 4];
  const LaneRows queries = LaneRows::of(schedule, work_index);
  load_queries(q, p, queries);
  wgmma::fence_operand(q);
  OnlineSoftmax softmax = softmax_of(p);

  // Masks a step's scores. If its keys are summaries, it also adds their biases, and loads those of the next step.
  const SummaryBiases summaries(schedule, queries.batch, queries.head, queries.tile);
  float2 biases = schedule.summary_groups ? summaries.of_group(schedule, 0) : float2{};
  int step = 0;
  const auto apply_mask_and_biases = [&](float (&scores)[32]) {
    consumer.apply_mask(scores, -infinity());
    if (__builtin_expect(step++ >= schedule.summary_groups, true)) return;
    add_biases(scores, biases, softmax);
    biases = summaries.of_group(schedule, min(step, schedule.summary_groups - 1));
  };

  // Each iteration of the outer loop takes a run of steps that lie near enough in the pipeline to overlap.
  float acc[D / 2] = {};
  while (consumer.wait_step()) {
    float scores[32], weights[32];
    uint32_t packed_weights[16];

    // The run's first step has nothing to overlap with: compute q · kᵀ, and then its softmax.
    wgmma::gemm_nt<T>(scores, q, consumer.tile(kKeys));
    consumer.read_info();
    wgmma::wait_group(scores);
    apply_mask_and_biases(scores);
    softmax.update(weights, scores, acc, [] {});
    pack_fragment<T>(packed_weights, weights);

    uint32_t previous = consumer.current;
    while (consumer.wait_step_if_near()) {
      // Issue this step's q · kᵀ, and behind it the previous step's weights · v.
      wgmma::gemm_nt<T>(scores, q, consumer.tile(kKeys));
      wgmma::gemm_nn<T>(acc, packed_weights, consumer.tile(kValues, previous));
      consumer.read_info();

      // Run this step's softmax while the second matmul is in flight. Only a rescale has to wait for it.
      wgmma::wait_group<1>(scores);
      apply_mask_and_biases(scores);
      softmax.update(weights, scores, acc, [&] { wgmma::wait_group(acc); });

      // When that matmul ends, the previous step's stage and its weights' registers are free.
      wgmma::wait_group(acc, packed_weights);
      consumer.release(previous);
      pack_fragment<T>(packed_weights, weights);
      previous = consumer.current;
    }

    // Add the run's last step.
    wgmma::gemm_nn<T>(acc, packed_weights, consumer.tile(kValues, previous));
    wgmma::wait_group(acc);
    consumer.release(previous);
  }

  // Normalise and store.
  const LaneRows at = LaneRows::recomputed(schedule, work_index);
  if (at.tile < 0) return;
  float lse[2];
  softmax.finalize(acc, lse);
  forward_epilogue<T>(acc, lse, p, at);
}

template <class T, int D>
__device__ void sparse_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  const auto consume = [&](auto& consumer, int work_index) {
    forward_work_tile<T, D>(consumer, work_index, schedule, params);
  };
  auto& pipeline = shared_memory<PairPipeline<TilePair<D>, kStages>>();
  run_warp_specialized(pipeline, schedule, streams, consume, params.q, params.gate);
}

TW_SPARSE_KERNELS(sparse_forward)
