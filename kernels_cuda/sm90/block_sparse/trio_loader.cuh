// A loader for three consumers: a warp that takes batches from the tile scheduler, and fills every third stage.
#pragma once
#include "producer.cuh"
#include "trio_scheduler.cuh"

template <class Pipeline, class Streams>
class TrioLoader : public Loader<Pipeline, Streams> {
  using Base = Loader<Pipeline, Streams>;

 public:
  __device__ TrioLoader(Pipeline& pipeline, const Schedule& schedule, const Streams& streams, BatchQueue& queue,
                        const Sweep& sweep)
      : Base(pipeline, schedule, streams), queue_(queue), sweep_(sweep) {}

  // Returns after the last header.
  template <class... Stationary>
  __device__ void run(const Stationary&... stationary) {
    for (BatchQueue::Cursor cursor;; cursor.advance()) {
      queue_.full[cursor.batch()].wait_parity(cursor.parity());
      const Batch& batch = queue_.batches[cursor.batch()];
      const int size = uniform(batch.size);
      const int first = (warp() + Pipeline::kPositions - position_) % kLoaders;
      if (uniform(batch.is_header)) {
        const int work_index = uniform(batch.entries[0][0]);
        if (first == 0) publish_header(batch, work_index);
        if (work_index < 0) return;
        start_work_tile(work_index, uniform(batch.entries[0][1]), stationary...);
      } else {
        load_steps(batch, first, size);
      }
      position_ = (position_ + size) % Pipeline::kPositions;
      queue_.empty[cursor.batch()].arrive(1);
    }
  }

 private:
  using Base::pipeline_, Base::s_, Base::stage_of, Base::warp;
  static constexpr int kLoaders = Pipeline::kLoaders;
  static_assert(Batch::kMaxSteps == kLoaders * kLanes / 4);

  BatchQueue& queue_;
  const Sweep& sweep_;     // which the scheduler writes before its first batch
  uint32_t position_ = 0;  // of the batch's first step
  WorkTile work_;          // with the streamed side's head
  int first_of_head_;      // the index of the head's first work tile, or -1 if this one is not paced
  int warp_tile_;

  template <class... Stationary>
  __device__ void start_work_tile(int work_index, bool is_paced, const Stationary&... stationary) {
    work_ = WorkTile(s_, work_index, kTrio);
    warp_tile_ = TrioScheduler::warp_tile(s_, work_);
    first_of_head_ = is_paced ? work_index - work_.first / kTrio : -1;
    this->prefetch(work_, min(kTrio, s_.launch_groups - work_.first), stationary...);
    work_.head = work_.streamed_head(s_);
  }

  __device__ Mbarrier& full_of(int step) const {
    return pipeline_.full[TrioLink::barrier(Pipeline::link_to(position_ + step))];
  }

  __device__ void publish_header(const Batch& batch, int work_index) {
    this->acquire(position_);
    this->publish(stage_of(position_), {0, {uint32_t(work_index)}, batch.links[0]}, full_of(0), 0, lane_index() == 0);
    if (work_index >= 0 && lane_index() == 0) Sweep::count_start(s_);
  }

  __device__ void load_steps(const Batch& batch, int first, int size) {
    // The quads look after the steps first, first + 3, …. One whose step lies past the end repeats the last.
    const int own_step = min(first + lane_index() / 4 * kLoaders, size - 1);
    const uint32_t entry = batch.entries[own_step][quad_lane()];
    const uint32_t pause = uniform(sweep_.pause(s_, first_of_head_, entry >> kMaskBits));
    Quarter<TrioInfo> own = quarter_of(entry);
    this->mask_rows(work_, own);
    own.info.links = batch.links[own_step] | masked_flags(own.info);

#pragma unroll 1
    for (int step = first, quad = 0; step < size; step += kLoaders, ++quad) {
      const int stage = stage_of(position_ + step);
      this->load_step(work_, own, quad, stage, full_of(step), [&] {
        this->acquire(position_ + step);
        if (pause) __nanosleep(pause);
      });

      // Release the stage for the consumers that will not come.
      const int absent = __popcll(own.info.links & TrioLink::kAbsent * 0x100010001ull);
      if (lane_index() == 4 * quad && absent) pipeline_.empty[stage].arrive(absent * kWarpgroup);
    }
  }

  // Returns TrioLink::kMasked in each consumer's link, unless all its warps see all 64 columns, as ordinary keys.
  static __device__ uint64_t masked_flags(const TrioInfo& info) {
    uint64_t flags = 0;
#pragma unroll
    for (int shift = 0; shift < 16 * kTrio; shift += 16)
      if (!info.is_plain() || uint16_t(info.selected >> shift) != 0xffff) flags |= uint64_t{TrioLink::kMasked} << shift;
    return flags;
  }

  __device__ Quarter<TrioInfo> quarter_of(uint32_t entry) const {
    const int index = entry >> kMaskBits;
    const Piece piece = s_.pieces[index];
    uint64_t selected = selecting_warps<uint64_t, kTrio>(s_, work_.mask, warp_tile_, entry, piece.tile) << quad_lane();
    if (index < s_.summary_groups) selected |= uint64_t(index + 1) << TrioInfo::kSummaryShift;
    return {{selected}, piece, index < s_.wholes};
  }
};
