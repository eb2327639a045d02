// The pipeline of shared-memory stages from a block's loaders to its three consumers, and the consumers' end of it.
//
// A stage holds one step, or a header. A header has no tiles: it names the next work tile, and so ends the one before.
// Each stage links to the next stage of each consumer, which so jumps over the others' steps.
//
// A stage has 32 `full` barriers, and takes another in each lap of the pipeline. So a consumer can wait for a step that
// is many laps away, and not mistake an earlier phase for it.
#pragma once
#include "block_sparse/schedule.cuh"
#include "sm90/wgmma.cuh"

constexpr int kTrio = 3;

// A link is 16 bits that send a consumer to its next stage: the index of a `full` barrier, its parity, and flags.
struct TrioLink {
  static constexpr int kMaxStages = 16, kLaps = 32;
  static constexpr uint32_t kOddPhase = kMaxStages * kLaps;
  static constexpr uint32_t kHeader = 1 << 10;  // the target is a header
  static constexpr uint32_t kPass = 1 << 11;    // the target is another consumer's step, which only holds the next link
  static constexpr uint32_t kFar = 1 << 12;     // waiting for the target would stall the pipeline if a stage were held
  static constexpr uint32_t kMasked = 1 << 13;  // the step that holds the link must be masked
  static constexpr uint32_t kAbsent = 1 << 14;  // no link: this consumer does not come to the stage

  static __device__ uint32_t to(int stage, int lap) {
    return stage * kLaps + lap % kLaps + lap / kLaps % 2 * kOddPhase;
  }
  static __device__ uint32_t barrier(uint32_t link) { return link % kOddPhase; }
  static __device__ uint32_t stage(uint32_t link) { return barrier(link) / kLaps; }
  static __device__ uint32_t parity(uint32_t link) { return link / kOddPhase % 2; }
};

// What a loader tells the consumers about a stage. For most steps they read only their link.
struct alignas(16) TrioInfo {
  // Bit 4 * w + q of `selected` is set if consumer warp w selects quarter q. The bits above these say what is unusual.
  static constexpr int kSummaryShift = 16 * kTrio;  // 15 bits: one more than the step's group of summaries, or 0
  static constexpr uint64_t kPoisoned = uint64_t{1} << 63;  // the step has a tile size out of range

  uint64_t selected;
  uint32_t rows[2];  // set for each row that is not padding; a header's rows[0] is its work tile, or -1 at the end
  uint64_t links;    // 16 bits for each consumer

  __device__ void poison() { selected |= kPoisoned; }

  // Tells whether the step has 64 ordinary keys.
  __device__ bool is_plain() const { return (rows[0] & rows[1]) == ~0u && selected >> kSummaryShift == 0; }
};

template <class StageType, int kStageCount>
struct TrioPipeline {
  using Stage = StageType;
  using Info = TrioInfo;
  static constexpr int kConsumers = kTrio;
  static constexpr int kLoaders = 3;
  static constexpr int kStages = kStageCount;
  static constexpr int kStats = 0;
  static constexpr int kPositions = 2 * TrioLink::kLaps * kStages;  // after which the links repeat
  static_assert(kStages <= TrioLink::kMaxStages);
  static_assert(kStages % kLoaders == 0, "a stage has one loader, which therefore sees every phase of `empty`");

  Stage stages[kStages];  // a step's rows of the two streamed tensors
  Info infos[kStages];
  Mbarrier full[kStages * TrioLink::kLaps];
  Mbarrier empty[kStages];
  Mbarrier landed[kLoaders];  // see Loader::publish_without_hidden_rows

  __device__ void init() {
    if (threadIdx.x < kStages * TrioLink::kLaps) full[threadIdx.x].init(1);
    if (threadIdx.x < kStages) empty[threadIdx.x].init(kWarpgroup * kConsumers);
    if (threadIdx.x < kLoaders) landed[threadIdx.x].init(1);
  }

  // Positions count the stages that have been filled.
  static __device__ uint32_t link_to(uint32_t position) { return TrioLink::to(position % kStages, position / kStages); }
};

// How many of a step's 64 columns a warp sees. Summaries and poisoned steps count as some, since they need masking too.
enum class Visible { kNone, kSome, kAll };

// For each step, a consumer calls one of the waits, then `read_link`, and in the end `release`.
template <class Pipeline>
class TrioConsumer {
 public:
  uint32_t current;  // the link to the step last waited for

  __device__ explicit TrioConsumer(Pipeline& pipeline) : pipeline_(pipeline), warp_(warp_index()) {}

  // Waits for a header, and returns the index of its work tile, or -1 after the last.
  __device__ int wait_header() {
    follow_link();
    const int work_index = uniform(info().rows[0]);
    pass();
    return work_index;
  }

  // Waits for this consumer's next step. Returns false at the end of the work tile.
  __device__ bool wait_step() {
    while (link_ & TrioLink::kPass) {
      follow_link();
      pass();
    }
    return !(link_ & TrioLink::kHeader) && follow_link();
  }

  // Waits for the next step while the current one is still held. Returns false, without waiting, if there is none near.
  __device__ bool wait_step_if_near() {
    return !(link_ & (TrioLink::kHeader | TrioLink::kPass | TrioLink::kFar)) && follow_link();
  }

  // This is apart from the waits so that its latency can pass while a matmul runs.
  __device__ void read_link() { link_ = uniform(reinterpret_cast<const uint16_t*>(&info().links)[warp_ / 4]); }

  // Hands a step's stage back to its loader. Every lane arrives, so that racecheck can follow it.
  __device__ void release(uint32_t step) { pipeline_.empty[TrioLink::stage(step)].arrive(1); }

  // Returns the current step's rows of streamed tensor 0 or 1.
  __device__ const auto& tile(int tensor) const { return pipeline_.stages[TrioLink::stage(current)].tiles[tensor]; }

  // Tells how much of the step this warp sees. If its group is not mixed, the link knows. Otherwise all lanes read the
  // same info: the votes only show the compiler that the branches do not diverge.
  template <bool kIsMixed>
  __device__ Visible visible() const {
    if constexpr (!kIsMixed) return link_ & TrioLink::kMasked ? Visible::kSome : Visible::kAll;
    const TrioInfo step = info();
    const uint32_t quarters = step.selected >> 4 * warp_ & 15;
    if (__all_sync(kAllLanes, quarters == 0 && !(step.selected & TrioInfo::kPoisoned))) return Visible::kNone;
    return __all_sync(kAllLanes, quarters == 15 && step.is_plain()) ? Visible::kAll : Visible::kSome;
  }

  // Returns the group of summaries that the step holds, or -1.
  __device__ int summary_group() const { return uniform(info().selected >> TrioInfo::kSummaryShift & 0x7fff) - 1; }

  // Writes -inf to the columns that are padding or that this warp does not select, or NaN if the step is poisoned.
  __device__ void apply_mask(float (&scores)[32]) const {
    const TrioInfo step = info();
    const float fill = step.selected & TrioInfo::kPoisoned ? not_a_number() : -infinity();
    fill_masked(scores, step.selected >> 4 * warp_, step.rows, fill);
  }

 private:
  Pipeline& pipeline_;
  const int warp_;
  uint32_t link_ = TrioLink::to(0, 0);  // where this consumer goes next

  __device__ const TrioInfo& info() const { return pipeline_.infos[TrioLink::stage(current)]; }

  // Waits until the stage that `link_` names is full. It returns true, so that it can end a condition.
  __device__ bool follow_link() {
    current = link_;
    pipeline_.full[TrioLink::barrier(current)].wait_parity(TrioLink::parity(current));
    return true;
  }

  __device__ void pass() {
    read_link();
    release(current);
  }
};
