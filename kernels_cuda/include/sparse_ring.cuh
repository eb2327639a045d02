// The ring of steps between a block's producer and its consumers, and the consumers' end of it.
#pragma once
#include "sparse_schedule.cuh"
#include "wgmma.cuh"

// What a stage holds. A header holds no tiles: it ends one item and names the next, or -1.
struct alignas(16) Step {
  enum Kind : uint32_t { kTiles, kPoisoned, kHeader };

  Kind kind;
  uint32_t chosen;   // bit 4 * warp + quarter: that consumer warp selects it
  uint32_t rows[2];  // a bit for each row that is no padding; in a header, the item
};

template <int kDim, int kStageCount, bool kHasStats = false>
struct Ring {
  static constexpr int D = kDim, kStages = kStageCount;
  static constexpr bool kStats = kHasStats;
  static_assert(kStages > 4, "or one of the four producer warps could run two phases ahead of a barrier");

  Tile<D> tiles[kStages][2];
  float2 stats[kStats ? kStages : 1][64];
  Step steps[kStages];
  Barrier full[kStages], empty[kStages];
  uint32_t window[kConsumers][32];  // the producer's own, like `item`
  int item;

  __device__ void init() {
    if (threadIdx.x < kStages) full[threadIdx.x].init(1), empty[threadIdx.x].init(4 * kConsumers), fence_async();
    __syncthreads();
  }
};

// Every consumer warp visits every stage, and releases at once those that its warpgroup does not select.
template <class Ring>
class Reader {
 public:
  int item;

  __device__ explicit Reader(Ring& ring) : ring_(ring), warp_(warp_index()) { next(); }

  // Waits for this warpgroup's next step. At the end of an item it returns false, and `item` is the next one.
  __device__ bool next() {
    for (;; release()) {
      const Step step = look();
      if (is_mine(step)) return true;
      if (is_header(step)) {
        item = uniform(step.rows[0]);
        release();
        return false;
      }
    }
  }

  // The same while an earlier stage is held, which stops the ring: it gives up soon, and at the end of an item.
  __device__ bool next_if_near() {
    constexpr int kSkips = 2;
    static_assert(Ring::kStages > 4 + kSkips, "as in Ring, for releases that come out of order");
#pragma unroll 1
    for (int skipped = 0;; ++skipped, release()) {
      const Step step = look();
      if (is_mine(step)) return true;
      if (is_header(step) || skipped == kSkips) return false;
    }
  }

  // Moves on, and leaves the stage for a later `release`.
  __device__ int hold() {
    const int stage = stage_;
    if (++stage_ == Ring::kStages) stage_ = 0, phase_ ^= 1;
    return stage;
  }

  __device__ void release(int stage) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring_.empty[stage].arrive();
  }
  __device__ void release() { release(hold()); }

  __device__ const Tile<Ring::D>& tile(int which, int stage) const { return ring_.tiles[stage][which]; }
  __device__ const Tile<Ring::D>& tile(int which) const { return tile(which, stage_); }
  __device__ const float2* stats() const { return ring_.stats[stage_]; }

  // Overwrites the columns that are padding or that this warp does not select. A poisoned step makes all NaN.
  __device__ void hide(float (&scores)[32], float fill) const {
    if (is_plain_) return;
    const Step step = ring_.steps[stage_];
    if (step.kind == Step::kPoisoned) fill = not_a_number();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const uint32_t seen = step.chosen >> (4 * warp_ + quarter) & 1 ? step.rows[quarter / 2] >> 2 * quad_lane() : 0;
#pragma unroll
      for (int i = 8 * quarter; i < 8 * quarter + 8; ++i) scores[i] = seen >> (i / 4 % 4 * 8 + i % 2) & 1 ? scores[i] : fill;
    }
  }

 private:
  Ring& ring_;
  const int warp_;
  int stage_ = 0, phase_ = 0;
  bool is_plain_;

  __device__ Step look() {
    ring_.full[stage_].wait(phase_);
    const Step step = ring_.steps[stage_];
    is_plain_ = __all_sync(kAllLanes, (step.chosen >> 4 * warp_ & 15) == 15 && (step.rows[0] & step.rows[1]) == ~0u);
    return step;
  }

  // Every lane sees the same step. The votes only tell the compiler so.
  __device__ bool is_mine(const Step& step) const { return __any_sync(kAllLanes, step.chosen & 0xffff << warp_ / 4 * 16); }
  __device__ bool is_header(const Step& step) const { return __any_sync(kAllLanes, step.kind == Step::kHeader); }
};
