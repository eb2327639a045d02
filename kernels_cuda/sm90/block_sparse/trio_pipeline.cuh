// The pipeline of shared-memory stages from a block's producer to its three consumers, and the consumers' end of it.
//
// A stage holds one step, or a header. A header has no tiles: it names the next work tile, and so ends the one before.
// Every consumer visits every stage, and passes over the steps that it does not select. It holds one stage at a time.
#pragma once
#include "block_sparse/schedule.cuh"
#include "sm90/wgmma.cuh"

constexpr int kTrio = 3;

// What the producer tells the consumers about a stage.
struct alignas(16) TrioInfo {
  // Bit 4 * w + q of `selected` is set if consumer warp w selects quarter q. The bits above these say what is unusual.
  static constexpr int kSummaryShift = 16 * kTrio;  // 14 bits: one more than the step's group of summaries, or 0
  static constexpr uint64_t kPoisoned = uint64_t{1} << 62;  // the step has a tile size out of range
  static constexpr uint64_t kHeader = uint64_t{1} << 63;

  uint64_t selected;
  uint32_t rows[2];  // set for each row that is not padding; a header's rows[0] is its work tile, or -1 at the end

  static __device__ TrioInfo header(int work_index) { return {kHeader, {uint32_t(work_index)}}; }
  __device__ void poison() { selected |= kPoisoned; }
};

// The tile scheduler's list of pieces: see trio_scheduler.cuh.
using PieceList = uint16_t[kLanes * 32];

template <class StageType, int kStageCount, class Parked>
struct TrioPipeline {
  using Stage = StageType;
  using Info = TrioInfo;
  static constexpr int kConsumers = kTrio;
  static constexpr int kStages = kStageCount;
  static constexpr int kStats = 0;

  Stage stages[kStages];  // a step's rows of the two streamed tensors
  Info infos[kStages];
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
  Mbarrier landed[4];   // for each producer warp: see Producer::publish_without_hidden_rows
  int next_work_index;  // broadcasts the next work tile among the producer's warps
  PieceList list;
  Parked parked[4 * kConsumers];  // what each consumer warp has no registers for

  __device__ void init() {
    if (threadIdx.x < kStages) full[threadIdx.x].init(1);
    if (threadIdx.x < kStages) empty[threadIdx.x].init(kWarpgroup * kConsumers);
    if (threadIdx.x < 4) landed[threadIdx.x].init(1);
    fence_proxy_async();
    __syncthreads();
  }

  __device__ Mbarrier& full_of(int stage, int) { return full[stage]; }
};

// A consumer calls `wait_step` and `release` in turn until the work tile ends, and then `take_header`.
template <class Pipeline>
class TrioConsumer {
 public:
  __device__ explicit TrioConsumer(Pipeline& pipeline) : pipeline_(pipeline), warp_(warp_index()) {}

  // Waits for the next step that any warp of this consumer selects. Returns false at a header.
  __device__ bool wait_step() {
    while (true) {
      pipeline_.full[stage_].wait_parity(parity_);
      info_ = pipeline_.infos[stage_];
      if (__any_sync(kAllLanes, bool(info_.selected & TrioInfo::kHeader))) return false;
      if (__any_sync(kAllLanes, bool(info_.selected >> warp_ / 4 * 16 & 0xffff))) return true;
      release();
    }
  }

  // Returns the index of the header's work tile, or -1 after the last.
  __device__ int take_header() {
    const int work_index = uniform(pipeline_.infos[stage_].rows[0]);
    release();
    return work_index;
  }

  // Hands the stage back to the producer. Every lane arrives, so that racecheck can follow it.
  __device__ void release() {
    pipeline_.empty[stage_].arrive(1);
    if (++stage_ < Pipeline::kStages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  __device__ auto& parked() const { return pipeline_.parked[warp_]; }

  // Returns the step's rows of streamed tensor 0 or 1.
  __device__ const auto& tile(int tensor) const { return pipeline_.stages[stage_].tiles[tensor]; }

  // Tells whether this warp sees all 64 columns of the step, as ordinary keys.
  __device__ bool is_plain() const {
    const bool is_unmasked = selected_quarters() == 15 && (info_.rows[0] & info_.rows[1]) == ~0u;
    return __all_sync(kAllLanes, is_unmasked && info_.selected >> TrioInfo::kSummaryShift == 0);
  }

  // Returns the group of summaries that the step holds, or -1.
  __device__ int summary_group() const { return uniform(info_.selected >> TrioInfo::kSummaryShift & 0x3fff) - 1; }

  // Writes -inf to the columns that are padding or that this warp does not select, or NaN if the step is poisoned.
  __device__ void apply_mask(float (&scores)[32]) const {
    const float fill = info_.selected & TrioInfo::kPoisoned ? not_a_number() : -infinity();
    fill_masked(scores, selected_quarters(), info_.rows, fill);
  }

 private:
  Pipeline& pipeline_;
  const int warp_;
  uint32_t stage_ = 0, parity_ = 0;
  TrioInfo info_;

  __device__ uint32_t selected_quarters() const { return info_.selected >> 4 * warp_ & 15; }
};
