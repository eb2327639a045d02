// The frame of a kernel with three consumers, which have up to 160 registers a thread.
//
// The producer's last warp is the tile scheduler. It runs some batches ahead of the other three, the loaders, so that
// no load waits for it.
#pragma once
#include "trio_loader.cuh"
#include "trio_scheduler.cuh"

constexpr int kThreads = (kTrio + 1) * kWarpgroup;

template <class Pipeline>
struct TrioShared {
  Pipeline pipeline;
  BatchQueue queue;
  PieceList list;
  Sweep sweep;
};

template <class Pipeline>
__device__ inline void run_scheduler(TrioShared<Pipeline>& shared, const Schedule& s) {
  const Sweep sweep = Sweep::staggered<Pipeline::Stage::kHeadDim>(s);
  if (lane_index() == 0) shared.sweep = sweep;
  BatchWriter<Pipeline> writer(shared.queue);
  for (int index = blockIdx.x; index < s.work_tiles; index = uniform(lane_index() == 0 ? claim_work_tile(s) : 0)) {
    const WorkTile work(s, index, kTrio);
    const int warp_tile = TrioScheduler::warp_tile(s, work);
    const Sweep::Start start = sweep.start_of(s, work, warp_tile);
    writer.add_header(index, start.is_paced);
    RoundRobin<Pipeline> order(writer, s.is_paced);
    TrioScheduler scheduler(s, work, warp_tile, start.word, shared.list);
    scheduler.list_steps(order);
    order.run_all();
  }
  writer.finish();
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

// The body of a kernel. The consumers call `consume(consumer, work_index)` for each work tile. `stationary` are the
// tensors whose rows they load themselves, which the loaders prefetch for them.
template <class Pipeline, class Streams, class Consume, class... Stationary>
__device__ inline void run_warp_specialized(TrioShared<Pipeline>& shared, const Schedule& schedule,
                                            const Streams& streams, Consume consume, const Stationary&... stationary) {
  // At head size 64 the consumers need fewer registers, and the producer would spill with only 32.
  constexpr int kConsumerRegisters = Pipeline::Stage::kHeadDim == 128 ? 160 : 152;
  shared.pipeline.init();
  shared.queue.init(Pipeline::kLoaders);
  fence_proxy_async();
  __syncthreads();
  if (warp_index() / 4 == kTrio) {
    setmaxnreg_dec<512 - kTrio * kConsumerRegisters>();
    if (warp_index() % 4 == Pipeline::kLoaders) {
      run_scheduler(shared, schedule);
    } else {
      TrioLoader<Pipeline, Streams> loader(shared.pipeline, schedule, streams, shared.queue, shared.sweep);
      loader.run(stationary...);
    }
  } else {
    setmaxnreg_inc<kConsumerRegisters>();
    TrioConsumer<Pipeline> consumer(shared.pipeline);
    for (int work_index; (work_index = consumer.wait_header()) >= 0;) {
      consume(consumer, work_index);
      __syncwarp();
    }
  }
}
