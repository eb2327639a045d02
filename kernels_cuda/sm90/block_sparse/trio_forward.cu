// forward.cu for large launches, with three consumers to share the loads.
//
// A persistent, warp-specialised block owns 192 queries of one head at a time: 64 to a consumer warpgroup, with the
// output and most of q in registers. Shared memory is a pipeline of key and value tiles, which the loaders fill by TMA.
// The chip's power limit bounds it, so it gains from each load that consumers share, and from busy tensor cores, which
// do the same work at a lower clock and voltage. A consumer's softmax runs beside the other consumers' matmuls.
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

template <int D>
struct Shared {
  SharedTile<64> queries[kTrio];  // unused at head size 64
  TrioShared<TrioPipeline<TilePair<D>, D == 128 ? 6 : 9>> frame;
  Parked parked[4 * kTrio];
};

// A consumer's q. At head size 128 its first 48 channels stay in shared memory, which frees the registers for one
// step's weights beside the next step's scores. Fewer do not free enough.
template <class T, int D>
class Queries {
 public:
  __device__ Queries(SharedTile<64>& tile, const Params& p, const LaneRows& at) : tile_(tile) {
    uint32_t q[D / 4];
    load_queries(q, p, at);

    // Once all warps have done with the last work tile's q, write the new one.
    if constexpr (kShared > 0) sync_warpgroup(warp_index() / 4);
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      const int row = threadIdx.x % kWarpgroup / kLanes * 16 + lane_index() / 4 + i % 2 * 8;
      if (i < 4 * kShared) reinterpret_cast<uint32_t*>(&tile.chunk(row, i / 2))[quad_lane()] = q[i];
      else rest_[i - 4 * kShared] = q[i];
    }
    wgmma::fence_operand(rest_);
    if constexpr (kShared > 0) {
      fence_proxy_async();
      sync_warpgroup(warp_index() / 4);
    }
  }

  // Issues scores = q · kᵀ.
  __device__ void multiply(float (&scores)[32], const SharedTile<D>& keys) {
    wgmma::gemm_nt<T, kShared>(scores, tile_, rest_, keys);
  }

  // At head size 64 both matmuls have one shape, which exposes the fault that `rewrite_operand` avoids.
  __device__ void rewrite(uint32_t zero) {
    if constexpr (D == 64) wgmma::rewrite_operand(rest_, zero);
  }

 private:
  static constexpr int kShared = D == 128 ? 3 : 0;  // slices of 16 channels

  const SharedTile<64>& tile_;
  uint32_t rest_[D / 4 - 4 * kShared];
};

// Tells whether the warps of these rows' group may select different steps: under a mask, if it is mixed or not full.
__device__ inline bool warps_differ(const Schedule& s, const LaneRows& at) {
  const int tile = __ldg(s.tiles + at.slot / 64 * 4 + quad_lane());
  return __any_sync(kAllLanes, tile != uniform(tile)) && s.bits;
}

// In a mixed group most steps are for only one tile. The other tiles' warps are idle: they skip the softmax, which
// saves power, and multiply zeros. The branches for that would slow the other groups, so the loop is compiled twice.
template <bool kIsMixed, class T, int D, class Pipeline>
__device__ void mainloop(float (&acc)[D / 2], OnlineSoftmax& softmax, Queries<T, D>& q,
                         TrioConsumer<Pipeline>& consumer, const SummaryBiases& summaries, const Schedule& schedule) {
  // Each iteration of the outer loop takes a run of steps that lie near enough in the pipeline to follow at once.
  while (consumer.wait_step()) {
    float scores[32];
    q.multiply(scores, consumer.tile(kKeys));
    consumer.read_link();
    wgmma::wait_group(scores);
    while (true) {
      q.rewrite(schedule.work_tiles >> 31);
      const Visible visible = consumer.template visible<kIsMixed>();
      if (visible == Visible::kSome) {
        consumer.apply_mask(scores);
        const int group = consumer.summary_group();
        if (group >= 0) add_biases(scores, summaries.of_group(schedule, group), softmax);
      }

      // Take the keys in two halves. The second half's softmax runs while the tensor cores add the first's weights · v.
      uint32_t packed_weights[2][8];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float weights[16];
        const auto wait_for_acc = [&] { if (half) wgmma::wait_group(acc); };
        const auto pack = [&] { pack_fragment<T>(packed_weights[half], weights); };
        if (visible == Visible::kNone) pack_fragment<T>(packed_weights[half], {});
        else softmax.update(weights, reinterpret_cast<float(&)[16]>(scores[16 * half]), acc, wait_for_acc, pack);
        if (half == 0) wgmma::fence_operand(acc);
        wgmma::gemm_nn_rows<T>(acc, packed_weights[half], consumer.tile(kValues), 32 * half);
      }

      const uint32_t step = consumer.current;
      if (!consumer.wait_step_if_near()) {
        wgmma::wait_group(acc, packed_weights[0], packed_weights[1]);
        consumer.release(step);
        break;
      }

      // Issue the next step's q · kᵀ right behind those matmuls, and wait once for all.
      float next_scores[32];
      q.multiply(next_scores, consumer.tile(kKeys));
      consumer.read_link();
      wgmma::wait_group(acc, next_scores, packed_weights[0], packed_weights[1]);
      consumer.release(step);
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = next_scores[i];
    }
  }
}

template <class T, int D, class Pipeline>
__device__ void forward_work_tile(Shared<D>& shared, TrioConsumer<Pipeline>& consumer, int work_index,
                                  const Schedule& schedule, const Params& p) {
  const LaneRows rows = consumer_rows(schedule, work_index);
  Parked& parked = shared.parked[warp_index()];
  if (lane_index() == 0) parked = {SummaryBiases(schedule, rows.batch, rows.head, rows.tile), work_index};
  __syncwarp();
  Queries<T, D> q(shared.queries[warp_index() / 4], p, rows);
  OnlineSoftmax softmax = softmax_of(p);

  float acc[D / 2] = {};
  if (warps_differ(schedule, rows)) mainloop<true>(acc, softmax, q, consumer, parked.summaries, schedule);
  else mainloop<false>(acc, softmax, q, consumer, parked.summaries, schedule);

  // Normalise and store.
  const LaneRows at = consumer_rows(schedule, uniform(parked.work_index));
  if (at.tile < 0) return;
  float lse[2];
  softmax.finalize(acc, lse);
  forward_epilogue<T>(acc, lse, p, at);
}

template <class T, int D>
__device__ void trio_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  Shared<D>& shared = shared_memory<Shared<D>>();
  const auto consume = [&](auto& consumer, int work_index) {
    forward_work_tile<T, D>(shared, consumer, work_index, schedule, params);
  };
  run_warp_specialized(shared.frame, schedule, streams, consume, params.q, params.gate);
}

TW_SPARSE_KERNELS(trio_forward)
