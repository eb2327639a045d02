// The producer of Hopper's block-sparse kernels, which are persistent and warp-specialised.
//
// One block runs on each multiprocessor until no work tile is left. Its first warpgroups are the consumers, whose code
// each kernel supplies. The last is the producer: it claims work tiles, and loads their steps into the pipeline.
// A tile scheduler says what these steps are: see pair_kernel.cuh and trio_kernel.cuh. The kernel's `Streams` issues
// the copies: see streams.cuh, and int8_forward.cu.
#pragma once
#include "block_sparse/schedule.cuh"
#include "loads.cuh"
#include "sm90/ptx.cuh"

// The producer's four warps each have a named barrier, and a tile scheduler may use those after them.
constexpr int kFirstSchedulerBarrier = kFirstFreeBarrier + 4;

// What a tile scheduler says about one quarter of a step.
template <class Info>
struct Quarter {
  Info info;  // what the consumers read; the producer fills in `rows`, and merges the four quarters
  Piece piece;
  bool is_whole;      // the piece fills all four quarters
  int consumer_mask;  // which of a pair of consumers wait for the step; all of a trio do
};

// The four warps load every fourth step each, because one warp cannot issue the 16 copies of four quarters in time.
template <class Pipeline, class Streams>
class Producer {
 public:
  using Info = typename Pipeline::Info;

  __device__ Producer(Pipeline& pipeline, const Schedule& schedule, const Streams& streams)
      : pipeline_(pipeline), s_(schedule), streams_(streams) {}

  // Calls `produce(work_index)` for each work tile of this block. A last header, for work tile -1, ends the consumers.
  template <class Produce>
  __device__ void run(Produce produce) {
    for (int work_index = blockIdx.x; work_index < s_.work_tiles; work_index = claim_work_tile()) produce(work_index);
    publish_header([] { return Info::header(-1); });
  }

  static __device__ void sync() { sync_warpgroup(Pipeline::kConsumers); }

  // The number of stages filled so far. It wraps after two laps, which keeps stage and parity.
  __device__ uint32_t position() const { return position_; }

  // Prefetches the work tile's stationary rows into L2. The consumers are still some steps away from this work tile,
  // so the rows are there when they load them.
  template <class... Stationary>
  __device__ void prefetch(const WorkTile& work, int groups, const Stationary&... stationary) const {
#pragma unroll
    for (int first = 0; first < 64 * Pipeline::kConsumers; first += kWarpgroup) {
      const int slot = min(first + int(threadIdx.x % kWarpgroup), 64 * groups - 1);
      const int token = __ldg(s_.tokens_of(work.batch, work.head) + 64 * work.group(s_, slot / 64) + slot % 64);
      const auto prefetch_row = [&](const Rows& x) {
#pragma unroll
        for (int channel = 0; channel < Pipeline::Stage::kHeadDim; channel += 64)
          if (x.data && token >= 0) prefetch_line(x.at<uint16_t>(work.batch, token, work.head) + channel);
      };
      (prefetch_row(stationary), ...);
    }
  }

  // Warp 0 fills a stage with `info()` and no tiles. The warps must have met at a barrier since the last step.
  template <class MakeInfo>
  __device__ void publish_header(MakeInfo info) {
    if (warp() == 0) {
      const Info header = info();
      const int stage = acquire(0);
      publish(stage, header, pipeline_.full_of(stage, kBoth), 0, lane_index() == 0);
    }
    advance(1);
  }

  // Loads so many steps, 32 at a time. `quarter_of(step)` returns the `Quarter` of this lane's place in its quad.
  // The warps must have met at a barrier since the last step. `work.head` is the streamed side's.
  template <class QuarterOf>
  __device__ void load_steps(const WorkTile& work, int steps, QuarterOf quarter_of) {
#pragma unroll 1
    for (int first = warp(); first < steps; first += 32) {
      // Each quad looks after one of the steps first, first + 4, …, first + 28, so a warp schedules eight steps for the
      // latency of one. A quad whose step lies past the end repeats the last, and loads nothing.
      Quarter<Info> own = quarter_of(min(first + lane_index() / 4 * 4, steps - 1));
      mask_rows(work, own);
      load_eight_steps(work, own, first, steps);
    }
    advance(steps);
  }

 private:
  Pipeline& pipeline_;
  const Schedule& s_;
  const Streams& streams_;
  uint32_t position_ = 0;
  bool landed_parity_ = false;

  static __device__ int warp() { return warp_index() % 4; }
  __device__ bool has_key_mask() const { return Streams::kReadsInPlace && s_.streamed; }
  __device__ void advance(int stages) { position_ = (position_ + stages) % (2 * Pipeline::kStages); }

  // A block starts on the work tile of its own index, and claims each later one from the counter that all share.
  // The warps meet at least once in each work tile, so all have read the last index before the next is written.
  __device__ int claim_work_tile() {
    if (threadIdx.x % kWarpgroup == 0) pipeline_.next_work_index = gridDim.x + atomicInc(s_.counter, s_.work_tiles - 1);
    sync();
    return uniform(pipeline_.next_work_index);
  }

  // Waits until the consumers have released this step's stage, and returns the stage.
  __device__ int acquire(int step) {
    const uint32_t position = position_ + step;
    const uint32_t stage = position % Pipeline::kStages;
    pipeline_.empty[stage].wait_parity(position / Pipeline::kStages % 2 ^ 1);
    return stage;
  }

  // The lane with `is_writer` writes `info`, and arrives on `done`, whose phase completes when `bytes` have landed.
  __device__ void publish(int stage, const Info& info, Mbarrier& done, int bytes, bool is_writer) {
    if (is_writer) {
      pipeline_.infos[stage] = info;
      done.arrive_expect_tx(bytes);
    }
    __syncwarp();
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
#pragma unroll 2
    for (int i = 0; i < 8; ++i) {
      const int2 pair = __ldg(tokens + i);
      rows |= ((pair.x >= 0) + 2 * (pair.y >= 0)) << 2 * i;
    }
    return rows;
  }

  // Works out which of the quarter's rows exist, and completes the step's info in the quad's first lane.
  __device__ void mask_rows(const WorkTile& work, Quarter<Info>& own) const {
    // Clip the piece to its tile's size. A short quarter starts at a negative row of its map, so TMA fills its first
    // rows with zeros and reads nothing past the size. A size out of range masks the whole step, with NaN.
    Piece& piece = own.piece;
    if (s_.sizes) {
      const int size = __ldg(s_.sizes + piece.tile);
      if (uint32_t(size) > s_.volume) {
        own.info.poison();
        piece.rows = 0;
      } else {
        piece.w = min(size - piece.rank - 16, 0);
        piece.rows = 0xffff << -piece.w & 0xffff;
      }
    }
    if (has_key_mask()) piece.rows = rows_with_tokens(work, piece.slot + (own.is_whole ? 16 * quad_lane() : 0));

    own.info.selected = quad_or(own.info.selected);
    own.info.rows[0] = piece.rows | __shfl_down_sync(kAllLanes, piece.rows, 1) << 16;
    own.info.rows[1] = __shfl_down_sync(kAllLanes, own.info.rows[0], 2);
  }

  __device__ void load_eight_steps(const WorkTile& work, const Quarter<Info>& own, int first, int steps) {
    constexpr int kStepBytes = sizeof(pipeline_.stages[0]) + 64 * Pipeline::kStats * sizeof(float);
#pragma unroll 1
    for (int step = first; step < min(first + 32, steps); step += 4) {
      // Take the stage after the warp before has taken its own, and then let the next warp go. Out of order, a warp
      // could get two phases ahead of an `empty` barrier.
      if (step > 0) bar_sync<2 * kLanes>(kFirstFreeBarrier + warp());
      const int stage = acquire(step);
      if (step + 1 < steps) bar_arrive<2 * kLanes>(kFirstFreeBarrier + (warp() + 1) % 4);

      // Publish the step, and issue its copies: one lane for a whole, and four for quarters.
      const bool is_own = step == first + lane_index() / 4 * 4;
      const bool is_writer = is_own && quad_lane() == 0;
      const bool must_zero = has_key_mask() && __any_sync(kAllLanes, is_own && own.piece.rows != 0xffff);
      Mbarrier& full = pipeline_.full_of(stage, own.consumer_mask);
      Mbarrier& done = must_zero ? pipeline_.landed[warp()] : full;
      publish(stage, own.info, done, kStepBytes, is_writer);
      if (own.is_whole ? is_writer : is_own) load_piece(work, own.piece, own.is_whole, stage, done);
      __syncwarp();
      if constexpr (Streams::kReadsInPlace)
        if (must_zero) publish_without_hidden_rows(stage, full, is_writer);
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
