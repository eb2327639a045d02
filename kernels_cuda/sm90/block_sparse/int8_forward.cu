// The block-sparse forward in 8 bits: INT8 for q · kᵀ, and FP8 for weights · v.
//
// A persistent, warp-specialised block owns 128 queries of one head at a time, which its two consumers quantise into
// registers. Shared memory is a pipeline of packed keys and values, which the producer fills by bulk copies. The
// consumers' arithmetic between the matmuls bounds it, with the chip's power limit.
#include "block_sparse/int8_softmax.cuh"
#include "mma.cuh"
#include "ordering.cuh"
#include "pair_kernel.cuh"

// The bits of an FP8 number are nearly eight times its logarithm, so this takes no exponential (Schraudolph's method).
template <int D>
struct Fp8Weights {
  static constexpr float kLargest = 448;
  // A line of eight bits an octave reaches zero three octaves before FP8's subnormals end, and so drops keys that share
  // a round with an attention sink. At head size 64 the sink's own score errs more, so to keep the error bound a
  // second, flatter line follows the subnormals.
  static constexpr bool kFollowsSubnormals = D == 64;

  static __device__ half2 of(half2 exponents) {
    const auto line = [&](float bits_per_octave, float bits_of_largest) {
      const half2 slope = __float2half2_rn(bits_per_octave * kByteUnit / kOctave);
      return __hfma2_sat(exponents, slope, __float2half2_rn(bits_of_largest * kByteUnit));
    };
    return kFollowsSubnormals ? __hmax2(line(8, 126), line(2, 36)) : line(8, 126);
  }
};

struct Streams {
  Packed packed;

  static constexpr bool kReadsInPlace = false;

  // Issues the copies that put a piece into a stage, from this quarter on.
  template <int D>
  __device__ void load(PackedGroup<D>& stage, int quarter, const WorkTile& work, const Piece& piece, bool is_whole,
                       Mbarrier& done) const {
    const PackedGroup<D>& group = packed.groups_of<D>(work.batch, work.head)[piece.slot / 64u];
    const int from = piece.slot / 16u % 4;
    cp_async_bulk(stage.keys + quarter, group.keys + from, is_whole ? sizeof(group) : sizeof(group.keys[0]), done);
    if (!is_whole) cp_async_bulk(stage.values + quarter, group.values + from, sizeof(group.values[0]), done);
  }
};

// A consumer's main loop. It takes its steps in rounds of two, which share a maximum and a pass over the accumulator.
// If no second step is near, a masked repeat of the first stands in. With `kSummaries` it takes only the steps of
// summaries, which come first.
template <int D, class Pipeline, bool kSummaries>
class MainLoop {
 public:
  __device__ MainLoop(PairConsumer<Pipeline>& consumer, Int8Softmax<D, Fp8Weights<D>>& softmax, uint32_t (&q)[D / 8],
                      const Schedule& schedule, const SummaryBiases& summaries)
      : consumer_(consumer), softmax_(softmax), q_(q), stages_(consumer.stage(0)), s_(schedule), summaries_(summaries) {
    // After a shuffle ptxas keeps these in registers. Otherwise it derives them again for each step.
    scales_ = __shfl_sync(kAllLanes, shared_address(&stages_) + stages_.key_scales(), lane_index() & 24);
    own_quarter_ = __shfl_sync(kAllLanes, 1 << lane_index() / 8, lane_index() & 24);
  }

  __device__ void run() {
    while (may_continue() && consumer_.wait_step()) {
      // Prologue: compute the first round's scores, with nothing to overlap.
      issue_scores(first_);
      issue_scores(second_, may_continue() && consumer_.wait_step_if_near());
      scale_scores();

      while (is_next_near()) {
        // Turn the round's exponents into weights, and multiply by its values.
        const bool is_first_full = consumer_.is_next_full();
        issue_product();

        // When the first step's weights · v ends, release its stage, and issue q · kᵀ for the next round's first step.
        wgmma::wait_group<1>(first_.weights);
        consumer_.release(first_.held);
        consumer_.wait_step_if(true, is_first_full);
        issue_scores(first_);
        const bool is_second_full = consumer_.is_next_full();

        // Add the product to the accumulator while that runs, which frees the registers for the second q · kᵀ.
        wgmma::wait_group<1>(product_, second_.weights);
        consumer_.release(second_.held);
        add_product();
        issue_scores(second_, consumer_.wait_step_if(is_next_near(), is_second_full));
        scale_scores();
      }

      // Drain the last round, since the next step is a header or far ahead, or the summaries have ended.
      issue_product();
      wgmma::wait_group(product_, first_.weights, second_.weights);
      consumer_.release(first_.held);
      if (second_.held != first_.held) consumer_.release(second_.held);
      add_product();
    }
    if (links_ & Link::kPoisoned) softmax_.poison();
  }

 private:
  struct Step {
    uint32_t held, key_scales[4], weights[8];
    int scores[32];
    half2 exponents[16], biases;

    __device__ uint32_t offset() const { return Link::stage(held) * sizeof(PackedGroup<D>); }
  };

  PairConsumer<Pipeline>& consumer_;
  Int8Softmax<D, Fp8Weights<D>>& softmax_;
  uint32_t (&q_)[D / 8];
  const PackedGroup<D>& stages_;
  const Schedule& s_;
  const SummaryBiases& summaries_;
  int steps_ = 0;         // how many steps have been issued
  uint32_t scales_;       // the address that this lane gives `ldmatrix` for the key scales of stage 0
  uint32_t own_quarter_;  // the bit of the quarter whose scale lies there
  uint32_t links_ = 0;    // the flags of all steps so far
  Step first_, second_;
  float product_[D / 2 + 4];

  __device__ bool may_continue() const { return !kSummaries || steps_ < s_.summary_groups; }
  __device__ bool is_next_near() const { return may_continue() & consumer_.is_next_near(); }

  // Issues q · kᵀ for the current step, and meanwhile loads its scales.
  __device__ void issue_scores(Step& step, bool exists = true) {
    step.held = consumer_.current;
    wgmma::gemm_8bit<8 * D, sizeof(CoreMatrix)>(step.scores, q_, stages_.keys, step.offset());
    consumer_.read_info();
    links_ |= consumer_.link();
    const bool is_selected = exists & bool(consumer_.selected_quarters() & own_quarter_);
    ldmatrix(step.key_scales, scales_ + step.offset() + (is_selected ? 0 : stages_.kToMasked));
    steps_ += exists;
    if (kSummaries) step.biases = exponents_of(summaries_.of_group(s_, steps_ - 1));
  }

  // The first step's scores are scaled while the second's matmul runs. Without the fence ptxas would wait for both.
  __device__ void scale_scores() {
    wgmma::wait_group<1>(first_.scores);
    softmax_.template scale_scores<true, kSummaries>(first_.exponents, first_.scores, first_.key_scales, first_.biases);
    pmevent_fence();
    wgmma::wait_group(second_.scores);
    softmax_.template scale_scores<false, kSummaries>(second_.exponents, second_.scores, second_.key_scales,
                                                      second_.biases);
  }

  // Issues weights · v, as a wgmma group for each step. It rounds all weights first, so no gap parts the matmuls.
  __device__ void issue_product() {
    constexpr int kRowStride = sizeof(CoreMatrix);
    constexpr int kDepthStride = sizeof(stages_.values[0]);
    softmax_.rescale();
    softmax_.quantize_weights(first_.weights, first_.exponents);
    softmax_.quantize_weights(second_.weights, second_.exponents);
    wgmma::fence_operand(second_.weights);
    wgmma::gemm_8bit<kRowStride, kDepthStride>(product_, first_.weights, stages_.values, first_.offset());
    wgmma::gemm_8bit<kRowStride, kDepthStride, true>(product_, second_.weights, stages_.values, second_.offset());
  }

  __device__ void add_product() {
#pragma unroll
    for (int i = 0; i <= D / 8; ++i) softmax_.add_product(i, product_ + 4 * i);
  }
};

template <class T, int D, class Pipeline>
__device__ void forward_work_tile(PairConsumer<Pipeline>& consumer, int work_index, const Packed& packed,
                                  const Schedule& schedule, const Params& p) {
  Int8Softmax<D, Fp8Weights<D>> softmax;
  uint32_t q[D / 8];
  const LaneRows queries = LaneRows::of(schedule, work_index);
  softmax.template load_queries<T>(q, packed.channels_of<D>(schedule, queries), p, queries);

  // The summaries have a copy of the main loop to themselves, so that the other steps pay nothing for their biases.
  const SummaryBiases summaries(schedule, queries.batch, queries.head, queries.tile);
  MainLoop<D, Pipeline, true>(consumer, softmax, q, schedule, summaries).run();
  MainLoop<D, Pipeline, false>(consumer, softmax, q, schedule, summaries).run();

  const LaneRows at = LaneRows::recomputed(schedule, work_index);
  if (at.tile >= 0) softmax.template epilogue<T>(packed.channels_of<D>(schedule, at), p, at);
}

template <class T, int D>
__device__ void int8_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  constexpr int kStages = D == 128 ? 13 : 16;
  const auto consume = [&](auto& consumer, int work_index) {
    forward_work_tile<T, D>(consumer, work_index, streams.packed, schedule, params);
  };
  auto& pipeline = shared_memory<PairPipeline<PackedGroup<D>, kStages>>();
  run_warp_specialized(pipeline, schedule, streams, consume, params.q, params.gate);
}

TW_SPARSE_KERNELS(int8_forward)
