// The frame of Hopper's block-sparse kernels: a persistent, warp-specialised block, and the producer that drives it.
//
// One block runs on each multiprocessor until no work tile is left. Its first two warpgroups are the consumers, whose
// code each kernel supplies. The third is the producer: it claims work tiles, asks the tile scheduler for their steps,
// and loads these into the pipeline. The kernel's `Streams` issues the copies: see streams.cuh, and int8_forward.cu.
#pragma once
#include "loads.cuh"
#include "pipeline.cuh"
#include "tile_scheduler.cuh"

constexpr int kProducerWarpgroup = kConsumers;
constexpr int kThreads = (kConsumers + 1) * kWarpgroup;

// The four warps load every fourth step each, because one warp cannot issue the 16 copies of four quarters in time.
template <class Pipeline, class Streams>
class Producer {
 public:
  __device__ Producer(Pipeline& pipeline, const Schedule& schedule, const Streams& streams)
      : pipeline_(pipeline), s_(schedule), streams_(streams) {}

  template <class... Stationary>
  __device__ void run(const Stationary&... stationary) {
    for (int work_index = blockIdx.x; work_index < s_.work_tiles; work_index = claim_work_tile()) {
      WorkTile work(s_, work_index);
      TileScheduler scheduler(s_, work);
      prefetch(work, stationary...);
      work.head = work.streamed_head(s_);
      for (int first_piece = 0; first_piece < s_.piece_count; first_piece += TileScheduler::kWindow) {
        // Each warp counts the window's steps for itself.
        const int steps = scheduler.open_window(first_piece);

        // Once all warps have read `next_work_index` and published the previous window, warp 0 publishes the header.
        sync_warpgroup(kProducerWarpgroup);
        if (warp() == 0) publish_header({links(scheduler, kHeader, steps), 0, {uint32_t(work_index)}});

        // The warps load the steps, 32 in each iteration.
        for (int step = warp(); step < steps; step += 32) load_eight_steps(work, scheduler, step, steps);
        header_position_ = (header_position_ + 1 + steps) % (2 * Pipeline::kStages);
      }
    }
    // A last header, for work tile -1, ends the consumers.
    if (warp() == 0) publish_header({0, 0, {~0u}});
  }

 private:
  static constexpr int kHeader = -1;  // a window's header counts as the step before its first

  Pipeline& pipeline_;
  const Schedule& s_;
  const Streams& streams_;
  // The number of stages filled before this window's header. It wraps after two laps, which keeps stage and parity.
  uint32_t header_position_ = 0;
  bool landed_parity_ = false;

  static __device__ int warp() { return warp_index() % 4; }

  // A block starts on the work tile of its own index, and claims each later one from the counter that all share.
  __device__ int claim_work_tile() {
    if (threadIdx.x % kWarpgroup == 0) pipeline_.next_work_index = gridDim.x + atomicInc(s_.counter, s_.work_tiles - 1);
    sync_warpgroup(kProducerWarpgroup);
    return uniform(pipeline_.next_work_index);
  }

  // Prefetches the work tile's stationary rows into L2, one row for each thread. The consumers are still some steps
  // away from this work tile, so the rows are there when they load them.
  template <class... Stationary>
  __device__ void prefetch(const WorkTile& work, const Stationary&... stationary) const {
    const int slot = threadIdx.x % kWarpgroup;
    const int token = __ldg(s_.tokens_of(work.batch, work.head) + 64 * work.group(s_, slot / 64) + slot % 64);
    const auto prefetch_row = [&](const Rows& x) {
#pragma unroll
      for (int channel = 0; channel < Pipeline::Stage::kHeadDim; channel += 64)
        if (x.data && token >= 0) prefetch_line(x.at<uint16_t>(work.batch, token, work.head) + channel);
    };
    (prefetch_row(stationary), ...);
  }

  // Returns StepInfo::links for this step, in the even lanes. Each lane works out the link of consumer lane % 2.
  __device__ uint32_t links(const TileScheduler& scheduler, int step, int steps) const {
    const TileScheduler::NextStep next = scheduler.next_step(step + 1, lane_index() % 2);
    uint32_t link = Link::to((header_position_ + 1 + next.step) % Pipeline::kStages, next.consumer_mask);
    if (next.step == steps) link |= scheduler.is_last_window() ? Link::kNextWorkTile : Link::kNextWindow;
    else if (next.step - step < Pipeline::kStages - 2) link |= Link::kNear;
    return link | __shfl_down_sync(kAllLanes, link, 1) << 16;
  }

  // Waits until the consumers have released this step's stage, and returns the stage.
  __device__ int acquire(int step) {
    const uint32_t position = header_position_ + 1 + step;
    const uint32_t stage = position % Pipeline::kStages;
    pipeline_.empty[stage].wait_parity(position / Pipeline::kStages % 2 ^ 1);
    return stage;
  }

  // The lane with `is_writer` writes `info`, and arrives on `done`, whose phase completes when `bytes` have landed.
  __device__ void publish(int stage, const StepInfo& info, Mbarrier& done, int bytes, bool is_writer) {
    if (is_writer) {
      pipeline_.infos[stage] = info;
      done.arrive_expect_tx(bytes);
    }
    __syncwarp();
  }

  __device__ void publish_header(const StepInfo& info) {
    const int stage = acquire(kHeader);
    publish(stage, info, pipeline_.full[Link::to(stage, kBoth)], 0, lane_index() == 0);
  }

  // A hidden key's value may be NaN, which a weight of zero would not remove. So a step that is read in place and has
  // such keys lands on this warp's own barrier. The warp then zeroes their values, and only then tells the consumers.
  __device__ void publish_without_hidden_rows(int stage, Mbarrier& full, bool is_writer) {
    pipeline_.landed[warp()].wait_parity(landed_parity_);
    landed_parity_ = !landed_parity_;
    Streams::zero_values(pipeline_.stages[stage], pipeline_.infos[stage].rows);
    fence_proxy_async();
    __syncwarp();
    if (is_writer) full.arrive(1);
  }

  // Returns a bit for each of the 16 slots from `slot` on that holds a token of this sample.
  __device__ uint32_t rows_with_tokens(const WorkTile& work, int slot) const {
    const int2* tokens = reinterpret_cast<const int2*>(s_.streamed + (work.batch * s_.streamed_batch + slot));
    uint32_t rows = 0;
#pragma unroll 4
    for (int i = 0; i < 8; ++i) {
      const int2 pair = __ldg(tokens + i);
      rows |= ((pair.x >= 0) + 2 * (pair.y >= 0)) << 2 * i;
    }
    return rows;
  }

  // Loads steps first, first + 4, …, first + 28. Each quad looks after one step, and each lane after one quarter of it.
  __device__ void load_eight_steps(const WorkTile& work, const TileScheduler& scheduler, int first, int steps) {
    // Schedule all eight steps at once. A quad whose step lies past the window repeats the last, and loads nothing.
    const int own_step = first + lane_index() / 4 * 4;
    const int quarter = quad_lane();
    StepInfo info = {links(scheduler, min(own_step, steps - 1), steps)};
    const TileScheduler::Choice choice = scheduler.choose(min(own_step, steps - 1), quarter);
    Piece piece = s_.pieces[choice.piece];
    info.selected = scheduler.selecting_warps(choice, piece.tile) << quarter;

    // Clip the piece to its tile's size. A short quarter starts at a negative row of its map, so TMA fills its first
    // rows with zeros and reads nothing past the size. A size out of range masks the whole step, with NaN.
    if (s_.sizes) {
      const int size = __ldg(s_.sizes + piece.tile);
      if (uint32_t(size) > s_.volume) {
        info.links |= Link::kPoisoned * 0x10001;
        piece.rows = 0;
      } else {
        piece.w = min(size - piece.rank - 16, 0);
        piece.rows = 0xffff << -piece.w & 0xffff;
      }
    }
    const bool has_key_mask = Streams::kReadsInPlace && s_.streamed;
    if (has_key_mask) piece.rows = rows_with_tokens(work, piece.slot + (choice.is_whole ? 16 * quarter : 0));

    // Gather the four quarters' masks in the quad's first lane.
    info.selected |= __shfl_xor_sync(kAllLanes, info.selected, 1);
    info.selected |= __shfl_xor_sync(kAllLanes, info.selected, 2);
    info.rows[0] = piece.rows | __shfl_down_sync(kAllLanes, piece.rows, 1) << 16;
    info.rows[1] = __shfl_down_sync(kAllLanes, info.rows[0], 2);

    constexpr int kStepBytes = sizeof(pipeline_.stages[0]) + 64 * Pipeline::kStats * sizeof(float);
#pragma unroll 1
    for (int step = first; step < min(first + 32, steps); step += 4) {
      // Take the stage after the warp before has taken its own, and then let the next warp go. Out of order, a warp
      // could get two phases ahead of an `empty` barrier.
      if (step > 0) bar_sync<2 * kLanes>(kFirstFreeBarrier + warp());
      const int stage = acquire(step);
      if (step + 1 < steps) bar_arrive<2 * kLanes>(kFirstFreeBarrier + (warp() + 1) % 4);

      // Publish the step, and issue its copies: one lane for a whole, and four for quarters.
      const bool is_own = step == own_step;
      const bool must_zero = has_key_mask && __any_sync(kAllLanes, is_own && piece.rows != 0xffff);
      Mbarrier& full = pipeline_.full[Link::to(stage, choice.consumer_mask)];
      Mbarrier& done = must_zero ? pipeline_.landed[warp()] : full;
      publish(stage, info, done, kStepBytes, is_own && quarter == 0);
      if (is_own && (quarter == 0 || !choice.is_whole)) load_piece(work, piece, choice.is_whole, stage, done);
      __syncwarp();
      if constexpr (Streams::kReadsInPlace)
        if (must_zero) publish_without_hidden_rows(stage, full, is_own && quarter == 0);
    }
  }

  // Issues the copies of one piece: its rows of both streamed tensors, and their statistics.
  __device__ void load_piece(const WorkTile& work, const Piece& piece, bool is_whole, int stage, Mbarrier& done) {
    streams_.load(pipeline_.stages[stage], quad_lane(), work, piece, is_whole, done);
    if constexpr (Pipeline::kStats > 0) {
      const int64_t slot = int64_t(work.batch * s_.heads + work.head) * s_.slots + piece.slot;
      const int bytes = (is_whole ? 64 : 16) * Pipeline::kStats * sizeof(float);
      cp_async_bulk(pipeline_.stats[stage][8 * quad_lane()], s_.stats + slot * Pipeline::kStats, bytes, done);
    }
  }
};

// The body of a kernel. The consumers call `consume(consumer, work_index)` for each work tile. `stationary` are the
// tensors whose rows they load themselves, which the producer prefetches for them.
template <class Pipeline, class Streams, class Consume, class... Stationary>
__device__ inline void run_warp_specialized(Pipeline& pipeline, const Schedule& schedule, const Streams& streams,
                                            Consume consume, const Stationary&... stationary) {
  pipeline.init();
  if (warp_index() / 4 == kProducerWarpgroup) {
    setmaxnreg_dec<40>();
    Producer<Pipeline, Streams>(pipeline, schedule, streams).run(stationary...);
  } else {
    setmaxnreg_inc<232>();
    Consumer<Pipeline> consumer(pipeline);
    for (int work_index; (work_index = consumer.wait_header()) >= 0;) {
      consume(consumer, work_index);
      __syncwarp();
    }
  }
}

// Defines the entry point NAME_T_D, which calls NAME<T, D>.
#define TW_SPARSE_KERNEL(name, T, D)                                                      \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void name##_##T##_##D(             \
      const __grid_constant__ Streams streams, const __grid_constant__ Schedule schedule, \
      const __grid_constant__ Params params) {                                            \
    name<T, D>(streams, schedule, params);                                                \
  }
#define TW_SPARSE_KERNELS(name)     \
  TW_SPARSE_KERNEL(name, bf16, 64)  \
  TW_SPARSE_KERNEL(name, bf16, 128) \
  TW_SPARSE_KERNEL(name, fp16, 64)  \
  TW_SPARSE_KERNEL(name, fp16, 128)
