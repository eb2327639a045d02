// The frame of the kernels with two consumers, which have 232 registers a thread.
#pragma once
#include "pair_producer.cuh"
#include "pair_scheduler.cuh"

constexpr int kThreads = (kPair + 1) * kWarpgroup;

// Returns PairInfo::links for one of a window's steps, in the even lanes. Each lane works out the link of consumer
// lane % 2. The window's step 0 has `position` in the pipeline, and its header counts as step -1.
template <int kStages>
__device__ inline uint32_t links(const PairScheduler& scheduler, uint32_t position, int step, int steps) {
  const PairScheduler::NextStep next = scheduler.next_step(step + 1, lane_index() % 2);
  uint32_t link = Link::to((position + next.step) % kStages, next.consumer_mask);
  if (next.step == steps) link |= scheduler.is_last_window() ? Link::kNextWorkTile : Link::kNextWindow;
  else if (next.step - step < kStages - 2) link |= Link::kNear;
  return link | __shfl_down_sync(kAllLanes, link, 1) << 16;
}

template <class Pipeline, class Streams, class... Stationary>
__device__ inline void produce_work_tile(PairProducer<Pipeline, Streams>& producer, const Schedule& s, int work_index,
                                         const Stationary&... stationary) {
  WorkTile work(s, work_index, kPair);
  PairScheduler scheduler(s, work);
  producer.prefetch(work, kPair, stationary...);
  work.head = work.streamed_head(s);
  for (int first_piece = 0; first_piece < s.piece_count; first_piece += PairScheduler::kWindow) {
    // Each warp counts the window's steps for itself.
    const int steps = scheduler.open_window(first_piece);
    producer.sync();
    producer.publish_header([&] {
      return PairInfo::header(work_index, links<Pipeline::kStages>(scheduler, producer.position() + 1, -1, steps));
    });
    producer.load_steps(work, steps, [&](int step) -> PairQuarter {
      const uint32_t next = links<Pipeline::kStages>(scheduler, producer.position(), step, steps);
      const PairScheduler::Choice choice = scheduler.choose(step, quad_lane());
      const Piece piece = s.pieces[choice.piece];
      const uint32_t selected = scheduler.selecting_warps(choice, piece.tile) << quad_lane();
      return {{{next, selected}, piece, choice.is_whole}, choice.consumer_mask};
    });
  }
}

// The body of a kernel. The consumers call `consume(consumer, work_index)` for each work tile. `stationary` are the
// tensors whose rows they load themselves, which the producer prefetches for them.
template <class Pipeline, class Streams, class Consume, class... Stationary>
__device__ inline void run_warp_specialized(Pipeline& pipeline, const Schedule& schedule, const Streams& streams,
                                            Consume consume, const Stationary&... stationary) {
  pipeline.init();
  if (warp_index() / 4 == kPair) {
    setmaxnreg_dec<40>();
    PairProducer<Pipeline, Streams> producer(pipeline, schedule, streams);
    producer.run([&](int work_index) { produce_work_tile(producer, schedule, work_index, stationary...); });
  } else {
    setmaxnreg_inc<232>();
    PairConsumer<Pipeline> consumer(pipeline);
    for (int work_index; (work_index = consumer.wait_header()) >= 0;) {
      consume(consumer, work_index);
      __syncwarp();
    }
  }
}
