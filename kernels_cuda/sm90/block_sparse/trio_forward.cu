// forward.cu for large launches, with three consumers to share the loads.
//
// A persistent, warp-specialised block owns 192 queries of one head at a time: 64 to a consumer warpgroup, with q and
// the output in registers. Shared memory is a pipeline of key and value tiles, which the producer fills by TMA.
// The chip's power limit and L2 bound it, so each load that consumers share makes it faster. With 160 registers a
// consumer can take only one step at a time, but its softmax runs beside the other consumers' matmuls.
#include "block_sparse/forward.cuh"
#include "block_sparse/summaries.cuh"
#include "streams.cuh"
#include "trio_kernel.cuh"

enum StreamedTensor { kKeys, kValues };

// What a consumer warp keeps in shared memory during its main loop, which has no register to spare.
struct Parked {
  SummaryBiases summaries;
  int work_index;
};

template <class T, int D, class Pipeline>
__device__ int forward_work_tile(TrioConsumer<Pipeline>& consumer, int work_index, const Schedule& schedule,
                                 const Params& p) {
  uint32_t q[D / 4];
  const LaneRows queries = consumer_rows(schedule, work_index);
  load_queries(q, p, queries);
  wgmma::fence_operand(q);
  OnlineSoftmax softmax = softmax_of(p);
  Parked& parked = consumer.parked();
  if (lane_index() == 0) parked = {SummaryBiases(schedule, queries.batch, queries.head, queries.tile), work_index};
  __syncwarp();

  float acc[D / 2] = {};
  while (consumer.wait_step()) {
    // At this head size both matmuls have one shape, which exposes the fault that `rewrite_operand` avoids.
    if constexpr (D == 64) wgmma::rewrite_operand(q, schedule.work_tiles >> 31);

    // Compute q · kᵀ, and mask it.
    float scores[32];
    wgmma::gemm_nt<T>(scores, q, consumer.tile(kKeys));
    const bool is_plain = consumer.is_plain();
    wgmma::wait_group(scores);
    if (!is_plain) {
      consumer.apply_mask(scores);
      const int group = consumer.summary_group();
      if (group >= 0) add_biases(scores, parked.summaries.of_group(schedule, group), softmax);
    }

    // Take the keys in two halves. The second half's softmax runs while the tensor cores add the first's weights · v,
    // and the weights fit into the registers that the first half's scores leave.
    uint32_t packed_weights[2][8];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float weights[16];
      softmax.update(weights, reinterpret_cast<float(&)[16]>(scores[16 * half]), acc, [&] {
        if (half) wgmma::wait_group(acc);
      });
      pack_fragment<T>(packed_weights[half], weights);
      if (half == 0) wgmma::fence_operand(acc);
      wgmma::gemm_nn_rows<T>(acc, packed_weights[half], consumer.tile(kValues), 32 * half);
    }
    wgmma::wait_group(acc, packed_weights[0], packed_weights[1]);
    consumer.release();
  }
  const int next_work_index = consumer.take_header();

  // Normalise and store.
  const LaneRows at = consumer_rows(schedule, uniform(parked.work_index));
  if (at.tile >= 0) {
    float lse[2];
    softmax.finalize(acc, lse);
    forward_epilogue<T>(acc, lse, p, at);
  }
  return next_work_index;
}

template <class T, int D>
__device__ void trio_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  constexpr int kStages = D == 128 ? 7 : 14;
  const auto consume = [&](auto& consumer, int work_index) {
    return forward_work_tile<T, D>(consumer, work_index, schedule, params);
  };
  auto& pipeline = shared_memory<TrioPipeline<TilePair<D>, kStages, Parked>>();
  run_warp_specialized(pipeline, schedule, streams, consume, params.q, params.gate);
}

TW_SPARSE_KERNELS(trio_forward)
