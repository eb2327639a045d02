// The frame of a kernel with three consumers, which have 160 registers a thread.
#pragma once
#include "trio_scheduler.cuh"

constexpr int kThreads = (kTrio + 1) * kWarpgroup;

template <class Pipeline, class Streams, class... Stationary>
__device__ inline void produce_work_tile(Producer<Pipeline, Streams>& producer, PieceList& list, const Sweep& sweep,
                                         const Schedule& s, int work_index, const Stationary&... stationary) {
  producer.publish_header([&] { return TrioInfo::header(work_index); });
  WorkTile work(s, work_index, kTrio);
  const int groups = min(kTrio, s.launch_groups - work.first);
  TrioScheduler scheduler(s, work, groups, sweep.first_word(s, work.first), list);
  producer.prefetch(work, groups, stationary...);
  work.head = work.streamed_head(s);
  do producer.load_steps(work, scheduler.open_window(), [&](int step) { return scheduler.quarter_of(step); });
  while (scheduler.close_window());
}

// Returns the rows that this lane of a consumer holds. In a head's last work tile a consumer may have none.
__device__ inline LaneRows consumer_rows(const Schedule& s, int work_index) {
  const WorkTile work(s, work_index, kTrio);
  const int consumer = warp_index() / 4;
  const bool has_group = work.position(consumer) < s.launch_groups;
  LaneRows at = LaneRows::of(s, work, work.group(s, has_group ? consumer : 0), warp_index() % 4);
  if (!has_group) at.tile = -1;
  return at;
}

// The body of a kernel. The consumers call `consume(consumer, work_index)` for each work tile, which takes the next
// header and returns its work tile. The producer prefetches the rows of the `stationary` tensors for them.
template <class Pipeline, class Streams, class Consume, class... Stationary>
__device__ inline void run_warp_specialized(Pipeline& pipeline, const Schedule& schedule, const Streams& streams,
                                            Consume consume, const Stationary&... stationary) {
  pipeline.init();
  if (warp_index() / 4 == kTrio) {
    setmaxnreg_dec<32>();
    Sweep sweep;
    if (schedule.is_staggered) sweep.stagger<Pipeline::Stage::kHeadDim>(schedule);
    Producer<Pipeline, Streams> producer(pipeline, schedule, streams);
    producer.run([&](int index) { produce_work_tile(producer, pipeline.list, sweep, schedule, index, stationary...); });
  } else {
    setmaxnreg_inc<160>();
    TrioConsumer<Pipeline> consumer(pipeline);
    consumer.wait_step();
    for (int work_index = consumer.take_header(); work_index >= 0;) {
      work_index = consume(consumer, work_index);
      __syncwarp();
    }
  }
}
