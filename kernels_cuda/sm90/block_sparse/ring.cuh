// The ring of steps between a block's producer and its consumers, and the consumers' end of it.
//
// A consumer never looks at the other's steps: each step links to the next one of each consumer. So that it can
// still follow a barrier's phases, a stage has one `full` barrier for each audience.
#pragma once
#include "schedule.cuh"
#include "sm90/wgmma.cuh"

// Who reads a stage: consumer 0, consumer 1, or both.
constexpr int kBoth = 2;

// Where a consumer goes next. A header holds no tiles, and opens each window of the plan.
struct Link {
  static constexpr uint32_t kStage = 7, kAudienceShift = 3, kAudience = 3 << kAudienceShift;
  static constexpr uint32_t kNear = 1 << 5;      // it can be waited for while this step is held
  static constexpr uint32_t kHeader = 1 << 6;    // of the same item
  static constexpr uint32_t kNextItem = 1 << 7;  // a header too
  static constexpr uint32_t kPoisoned = 1 << 8;  // of the step that holds the link: its size is out of range

  static __device__ uint32_t to(int stage, int audience) { return stage | audience << kAudienceShift; }
};

struct alignas(16) Step {
  uint32_t links;    // 16 bits for each consumer
  uint32_t chosen;   // bit 4 * warp + quarter: that consumer warp selects it
  uint32_t rows[2];  // a bit for each row that is no padding; in a header, the item, or -1 after the last
};

template <int kDim, int kStageCount, int kStatCount = 0>
struct Ring {
  static constexpr int D = kDim, kStages = kStageCount, kStats = kStatCount;
  static_assert(kStages <= Link::kStage + 1);

  Tile<D> tiles[kStages][2];
  float2 stats[kStats ? kStages : 1][32][kStats ? kStats : 1];  // see sparse_gradients.cuh
  Step steps[kStages];
  Barrier full[kStages][3], empty[kStages];
  int item;  // the producer's own

  __device__ void init() {
    if (threadIdx.x < kStages) {
      for (Barrier& barrier : full[threadIdx.x]) barrier.init(1);
      empty[threadIdx.x].init(kWarpgroup * kConsumers), fence_async();
    }
    __syncthreads();
  }
};

template <class Ring>
class Reader {
 public:
  __device__ explicit Reader(Ring& ring) : ring_(ring), warp_(warp_index()) {}

  // Waits for the next item, which is -1 after the last.
  __device__ int next_item() {
    enter();
    const int item = uniform(ring_.steps[at & Link::kStage].rows[0]);
    read_step(), release(at);
    return item;
  }

  // Waits for this consumer's next step. False at the end of the item. `read_step` must follow.
  __device__ bool next() {
    while (link_ & Link::kHeader) next_item();
    return !(link_ & Link::kNextItem) && enter();
  }

  // The same while the current step is held. False if the wait could stop the ring.
  __device__ bool next_if_near() { return link_ & Link::kNear && enter(); }

  // The same for the second of two steps that both consumers take. No window ends between them.
  __device__ void next_of_pair() { enter(); }

  // Apart from `next`, so that its latency can pass while a matmul runs.
  __device__ void read_step() {
    const Step step = ring_.steps[at & Link::kStage];
    link_ = uniform(step.links >> warp_ / 4 * 16);
    is_plain_ = __all_sync(kAllLanes, (step.chosen >> 4 * warp_ & 15) == 15 && (step.rows[0] & step.rows[1]) == ~0u);
  }

  // Ends the basic block with a loop that never launch_groups. ptxas would move the work that follows ahead of the matmuls
  // just started, and not let it run beside them.
  __device__ void keep_order() const {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %0, -1; again: @p nanosleep.u32 0; @p bra.uni again;}" ::"r"(link_));
  }

  // Every lane arrives. That is as fast as one for the warp, and racecheck can follow it.
  __device__ void release(uint32_t step) {
    const bool is_shared = (step & Link::kAudience) == Link::to(0, kBoth);
    ring_.empty[step & Link::kStage].arrive(is_shared ? 1 : kConsumers);
  }

  __device__ const Tile<Ring::D>& tile(int which, uint32_t step) const {
    return ring_.tiles[step & Link::kStage][which];
  }
  __device__ const Tile<Ring::D>& tile(int which) const { return tile(which, at); }
  __device__ const auto& stats() const { return ring_.stats[at & Link::kStage]; }

  // Overwrites the columns that are padding or that this warp does not select. A poisoned step makes all NaN.
  __device__ void hide(float (&scores)[32], float fill) const {
    if (is_plain_) return;
    const Step step = ring_.steps[at & Link::kStage];
    if (link_ & Link::kPoisoned) fill = not_a_number();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const uint32_t seen = step.chosen >> (4 * warp_ + quarter) & 1 ? step.rows[quarter / 2] >> 2 * quad_lane() : 0;
#pragma unroll
      for (int i = 8 * quarter; i < 8 * quarter + 8; ++i)
        scores[i] = seen >> (i / 4 % 4 * 8 + i % 2) & 1 ? scores[i] : fill;
    }
  }

  uint32_t at;  // the link that led to the current step

 private:
  Ring& ring_;
  const int warp_;
  uint32_t link_ = Link::to(0, kBoth), phases_ = 0;
  bool is_plain_;

  __device__ bool enter() {
    at = link_ & (Link::kStage | Link::kAudience);
    ring_.full[at & Link::kStage][at >> Link::kAudienceShift].wait(phases_ >> at & 1);
    phases_ ^= 1 << at;
    return true;
  }
};
