// The pipeline of shared-memory stages from a block's producer to its two consumers, and the consumers' end of it.
//
// A stage holds one step, or a header. A header has no tiles: it opens a window of the tile scheduler, and names the
// work tile. A consumer never looks at the other's steps, because each stage links to the next stage of each consumer.
// A waiter must see every phase of an mbarrier, so each stage has one `full` barrier for each consumer mask.
#pragma once
#include "block_sparse/schedule.cuh"
#include "sm90/wgmma.cuh"

// A link is 16 bits that send a consumer to its next stage: that stage's consumer mask, its index, and flags.
struct Link {
  static constexpr int kMaxStages = 16;
  static constexpr uint32_t kTarget = 4 * kMaxStages - 1;
  static constexpr uint32_t kNear = 1 << 6;          // the target is a step that can be filled while this one is held
  static constexpr uint32_t kNextWindow = 1 << 7;    // the target is another header of the same work tile
  static constexpr uint32_t kNextWorkTile = 1 << 8;  // the target is the next work tile's header
  static constexpr uint32_t kPoisoned = 1 << 9;      // the step that holds the link has a tile size out of range

  static __device__ uint32_t to(int stage, int consumer_mask) { return 4 * stage + consumer_mask; }
  static __device__ uint32_t stage(uint32_t target) { return target / 4; }
};

// What the producer tells the consumers about a stage.
struct alignas(16) PairInfo {
  uint32_t links;     // consumer 0's link in the low half, and consumer 1's in the high half
  uint32_t selected;  // bit 4 * w + q is set if consumer warp w selects quarter q
  uint32_t rows[2];   // set for each row that is not padding; a header's rows[0] is its work tile, or -1 at the end

  static __device__ PairInfo header(int work_index, uint32_t links = 0) { return {links, 0, {uint32_t(work_index)}}; }
  __device__ void poison() { links |= Link::kPoisoned * 0x10001; }
};

template <class StageType, int kStageCount, int kStatCount = 0>
struct PairPipeline {
  using Stage = StageType;
  using Info = PairInfo;
  static constexpr int kConsumers = kPair;
  static constexpr int kLoaders = 4;
  static constexpr int kStages = kStageCount;
  static constexpr int kStats = kStatCount;
  static_assert(kStages <= Link::kMaxStages);

  Stage stages[kStages];                                        // a step's rows of the two streamed tensors
  float2 stats[kStats ? kStages : 1][32][kStats ? kStats : 1];  // their statistics; see block_sparse/backward.cuh
  PairInfo infos[kStages];
  Mbarrier full[4 * kStages];  // by a link's target
  Mbarrier empty[kStages];
  Mbarrier landed[kLoaders];  // see Loader::publish_without_hidden_rows
  int next_work_index;        // broadcasts the next work tile among the producer's warps

  __device__ void init() {
    if (threadIdx.x < 4 * kStages) full[threadIdx.x].init(1);
    if (threadIdx.x < kStages) empty[threadIdx.x].init(kWarpgroup * kPair);
    if (threadIdx.x < kLoaders) landed[threadIdx.x].init(1);
    fence_proxy_async();
    __syncthreads();
  }

  __device__ Mbarrier& full_of(int stage, int consumer_mask) { return full[Link::to(stage, consumer_mask)]; }
};

// For each step, a consumer calls one of the waits, then `read_info`, and in the end `release`.
template <class Pipeline>
class PairConsumer {
 public:
  uint32_t current;  // the step last waited for, as a link's target

  __device__ explicit PairConsumer(Pipeline& pipeline) : pipeline_(pipeline), warp_(warp_index()) {}

  // Waits for a header, and returns the index of its work tile, or -1 after the last.
  __device__ int wait_header() {
    follow_link();
    const int work_index = uniform(pipeline_.infos[Link::stage(current)].rows[0]);
    read_info();
    release(current);
    return work_index;
  }

  // Waits for this consumer's next step. Returns false at the end of the work tile.
  __device__ bool wait_step() {
    while (link_ & Link::kNextWindow) wait_header();
    return !(link_ & Link::kNextWorkTile) && follow_link();
  }

  // Waits for the next step while the current one is still held. Returns false, without waiting, if the next is a
  // header or so far ahead that the wait could stall the pipeline.
  __device__ bool wait_step_if_near() { return link_ & Link::kNear && follow_link(); }

  // Waits for the second of two adjacent steps between which no window ends.
  __device__ void wait_second_of_pair() { follow_link(); }

  // These three are `wait_step_if_near` in parts, for a loop that is short of time between its matmuls. It calls
  // `is_next_full` early, to hide its latency. `wait_step_if` then touches the barrier only if the producer was late.
  __device__ bool is_next_near() const { return link_ & Link::kNear; }
  __device__ bool is_next_full() const {
    const uint32_t next = link_ & Link::kTarget;
    return pipeline_.full[next].test_parity(phases_ >> next / 2 & 1);
  }
  __device__ bool wait_step_if(bool is_near, bool is_full) {
    const uint32_t next = link_ & Link::kTarget;
    if (__builtin_expect(__any_sync(kAllLanes, is_near & !is_full), false))
      pipeline_.full[next].wait_parity(phases_ >> next / 2 & 1);
    phases_ ^= uint32_t(is_near) << next / 2;
    current = is_near ? next : current;
    asm("" : "+r"(current));  // or the compiler makes a branch of that
    return is_near;
  }

  // This is apart from the waits so that its latency can pass while a matmul runs.
  __device__ void read_info() {
    const PairInfo info = pipeline_.infos[Link::stage(current)];
    link_ = uniform(info.links >> warp_ / 4 * 16);
    selected_ = info.selected >> 4 * warp_;
    is_unmasked_ = __all_sync(kAllLanes, (selected_ & 15) == 15 && (info.rows[0] & info.rows[1]) == ~0u);
  }

  // A kernel that does not call `apply_mask` masks the current step by these.
  __device__ uint32_t selected_quarters() const { return selected_; }
  __device__ uint32_t link() const { return link_; }

  // Hands a step's stage back to the producer. A consumer that has the step to itself arrives for both.
  // Every lane arrives: that is as fast as one arrival for the warp, and racecheck can follow it.
  __device__ void release(uint32_t step) { pipeline_.empty[Link::stage(step)].arrive(step & kBoth ? 1 : kPair); }

  // Returns the rows of a held step. `tile` gives those of streamed tensor 0 or 1, by default in the current step.
  __device__ const typename Pipeline::Stage& stage(uint32_t step) const { return pipeline_.stages[Link::stage(step)]; }
  __device__ const auto& tile(int tensor, uint32_t step) const { return stage(step).tiles[tensor]; }
  __device__ const auto& tile(int tensor) const { return tile(tensor, current); }
  __device__ const auto& stats() const { return pipeline_.stats[Link::stage(current)]; }

  // Writes `fill` to the columns that are padding or that this warp does not select. A poisoned step fills with NaN.
  __device__ void apply_mask(float (&scores)[32], float fill) const {
    if (is_unmasked_) return;
    const PairInfo info = pipeline_.infos[Link::stage(current)];
    if (link_ & Link::kPoisoned) fill = not_a_number();
    fill_masked(scores, info.selected >> 4 * warp_, info.rows, fill);
  }

  // Ends the basic block, with a loop that never repeats. Otherwise ptxas would move the arithmetic that follows ahead
  // of the matmuls just issued, and not let it run beside them.
  __device__ void end_basic_block() const {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %0, -1; again: @p nanosleep.u32 0; @p bra.uni again;}" ::"r"(link_));
  }

 private:
  Pipeline& pipeline_;
  const int warp_;
  uint32_t link_ = Link::to(0, kBoth);  // where this consumer goes next
  uint32_t phases_ = 0;                 // the parity to wait for on each `full` barrier, at bit target / 2
  uint32_t selected_;                   // the quarters of the current step that this warp selects
  bool is_unmasked_;                    // this warp sees all 64 columns of the current step

  // Waits until the stage that `link_` names is full. It returns true, so that it can end a condition.
  __device__ bool follow_link() {
    current = link_ & Link::kTarget;
    pipeline_.full[current].wait_parity(phases_ >> current / 2 & 1);
    phases_ ^= 1 << current / 2;
    return true;
  }
};
