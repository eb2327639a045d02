// The producer for two consumers. All four of its warps run the tile scheduler, and each loads every fourth step.
#pragma once
#include "pair_pipeline.cuh"
#include "producer.cuh"

struct PairQuarter : Quarter<PairInfo> {
  int consumer_mask;  // which consumers wait for the step
};

template <class Pipeline, class Streams>
class PairProducer : public Loader<Pipeline, Streams> {
  using Base = Loader<Pipeline, Streams>;

 public:
  using Base::Base;

  // Calls `produce(work_index)` for each work tile of this block. A last header, for work tile -1, ends the consumers.
  template <class Produce>
  __device__ void run(Produce produce) {
    for (int work_index = blockIdx.x; work_index < s_.work_tiles; work_index = next_work_index()) produce(work_index);
    publish_header([] { return PairInfo::header(-1); });
  }

  static __device__ void sync() { sync_warpgroup(kPair); }

  // The number of stages filled so far. It wraps after two laps, which keeps stage and parity.
  __device__ uint32_t position() const { return position_; }

  // Warp 0 fills a stage with `info()` and no tiles. The warps must have met at a barrier since the last step.
  template <class MakeInfo>
  __device__ void publish_header(MakeInfo info) {
    if (warp() == 0) {
      const PairInfo header = info();
      const int stage = stage_of(position_);
      this->acquire(position_);
      this->publish(stage, header, pipeline_.full_of(stage, kBoth), 0, lane_index() == 0);
    }
    advance(1);
  }

  // Loads so many steps, 32 at a time. `quarter_of(step)` returns the `PairQuarter` of this lane's place in its quad.
  // The warps must have met at a barrier since the last step.
  template <class QuarterOf>
  __device__ void load_steps(const WorkTile& work, int steps, QuarterOf quarter_of) {
#pragma unroll 1
    for (int first = warp(); first < steps; first += 32) {
      // The quads look after the steps first, first + 4, …, first + 28. One whose step lies past the end repeats the
      // last, and loads nothing.
      PairQuarter own = quarter_of(min(first + lane_index() / 4 * 4, steps - 1));
      this->mask_rows(work, own);
#pragma unroll 1
      for (int step = first, quad = 0; step < min(first + 32, steps); step += 4, ++quad) {
        const int stage = stage_of(position_ + step);
        Mbarrier& full = pipeline_.full_of(stage, __shfl_sync(kAllLanes, own.consumer_mask, 4 * quad));
        this->load_step(work, own, quad, stage, full, [&] { acquire_in_turn(step, steps); });
      }
    }
    advance(steps);
  }

 private:
  using Base::pipeline_, Base::s_, Base::stage_of, Base::warp;

  uint32_t position_ = 0;

  __device__ void advance(int stages) { position_ = (position_ + stages) % (2 * Pipeline::kStages); }

  // The warps meet at least once in each work tile, so all have read the last index before the next is written.
  __device__ int next_work_index() {
    if (threadIdx.x % kWarpgroup == 0) pipeline_.next_work_index = claim_work_tile(s_);
    sync();
    return uniform(pipeline_.next_work_index);
  }

  // Takes a step's stage after the warp before has taken its own, and then lets the next warp go. Out of order, a warp
  // could get two phases ahead of an `empty` barrier.
  __device__ void acquire_in_turn(int step, int steps) {
    if (step > 0) bar_sync(kFirstFreeBarrier + warp(), 2 * kLanes);
    this->acquire(position_ + step);
    if (step + 1 < steps) bar_arrive(kFirstFreeBarrier + (warp() + 1) % 4, 2 * kLanes);
  }
};
