// The ring of steps between a block's producer and its consumers, and the consumers' end of it.
#pragma once
#include "sparse_schedule.cuh"
#include "wgmma.cuh"

// What a stage holds. A header holds no tiles: it ends one item and names the next, or -1.
struct alignas(16) Step {
  static constexpr uint32_t kHeader = 1u << 31, kPoisoned = 1u << 30;

  uint32_t chosen[2];  // bit 4 * warp + quarter: that consumer warp selects it. The flags above sit in chosen[1].
  uint32_t rows[2];    // a bit for each row that is no padding; in a header, the item
};

template <int kDim, int kStageCount, int kConsumerCount, bool kHasStats = false>
struct Ring {
  static constexpr int D = kDim, kStages = kStageCount, kConsumers = kConsumerCount;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr bool kStats = kHasStats;
  static_assert(kConsumers <= 3, "a step has 16 bits for each consumer, and its flags");
  static_assert(kStages >= 4, "or one of the four producer warps could run two phases ahead of a barrier");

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

template <int kStages>
struct Cursor {
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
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
      ring_.full[at_.stage].wait(at_.phase);
      const Step step = ring_.steps[at_.stage];
      if (__any_sync(kAllLanes, step.chosen[1] & Step::kHeader)) {
        item = uniform(step.rows[0]);
        release();
        return false;
      }
      const uint32_t chosen = __byte_perm(step.chosen[0], step.chosen[1], 0x10 + 0x22 * (warp_ / 4)) & 0xffff;
      quarters_ = chosen >> warp_ % 4 * 4 & 15;
      is_plain_ = __all_sync(kAllLanes, quarters_ == 15 && (step.rows[0] & step.rows[1]) == ~0u);
      if (__any_sync(kAllLanes, chosen)) return true;
    }
  }

  __device__ void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring_.empty[at_.stage].arrive();
    at_.advance();
  }

  __device__ const Tile<Ring::D>& tile(int which) const { return ring_.tiles[at_.stage][which]; }
  __device__ const float2* stats() const { return ring_.stats[at_.stage]; }

  // Overwrites the columns that are padding or that this warp does not select. A poisoned step makes all NaN.
  __device__ void hide(float (&scores)[32], float fill) const {
    if (is_plain_) return;
    const Step step = ring_.steps[at_.stage];
    if (step.chosen[1] & Step::kPoisoned) fill = not_a_number();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const uint32_t seen = quarters_ >> quarter & 1 ? step.rows[quarter / 2] >> 2 * quad_lane() : 0;
#pragma unroll
      for (int i = 8 * quarter; i < 8 * quarter + 8; ++i) scores[i] = seen >> (i / 4 % 4 * 8 + i % 2) & 1 ? scores[i] : fill;
    }
  }

 private:
  Ring& ring_;
  const int warp_;
  Cursor<Ring::kStages> at_;
  uint32_t quarters_;
  bool is_plain_;
};
