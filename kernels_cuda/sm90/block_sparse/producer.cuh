// What the producers of Hopper's block-sparse kernels share. These kernels are persistent and warp-specialised.
//
// One block runs on each multiprocessor until no work tile is left. Its first warpgroups are the consumers, whose code
// each kernel supplies. The last is the producer: it claims work tiles, and loads their steps into the pipeline.
// A tile scheduler says what these steps are: see pair_kernel.cuh and trio_kernel.cuh. The kernel's `Streams` issues
// the copies: see streams.cuh, and int8_forward.cu.
#pragma once
#include "block_sparse/schedule.cuh"
#include "loads.cuh"
#include "sm90/ptx.cuh"

// A block starts on the work tile of its own index. One thread claims each later one, from the counter that all share.
__device__ inline int claim_work_tile(const Schedule& s) { return gridDim.x + atomicInc(s.counter, s.work_tiles - 1); }

// Returns a bit for each consumer warp at which a second or later tile of its group begins. Only a mixed group has any.
// Lane w holds `warp_tile`, which is consumer warp w's row of the mask, or -1.
__device__ inline uint32_t later_tiles(int warp_tile) {
  const int previous = __shfl_up_sync(kAllLanes, warp_tile, 1, 4);
  return __ballot_sync(kAllLanes, warp_tile >= 0 && warp_tile != previous);
}

// Returns a word whose bit 4 * w is set if consumer warp w selects a piece of `tile`. `consumers` has a bit for each
// group that selects it. A warp without a tile stores nothing, so its bit may be either.
template <class Word, int kConsumers>
__device__ inline Word selecting_warps(const Schedule& s, int mask, int warp_tile, uint32_t consumers, uint32_t tile) {
  // If each group's warps share one tile, `consumers` is the answer. Otherwise each warp's mask row is read.
  const bool is_mixed = later_tiles(warp_tile) && s.bits;
  Word warps = 0;
  if (!is_mixed) {
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer)
      warps |= Word(consumers >> consumer & 1) * 0x1111 << 16 * consumer;
    return warps;
  }
#pragma unroll 4
  for (int warp = 4 * kConsumers - 1; warp >= 0; --warp) {
    const int row = __shfl_sync(kAllLanes, warp_tile, warp);
    uint32_t word = 0;
    if (row >= 0 && consumers >> warp / 4 & 1)
      word = __ldg(s.bits + (int64_t(mask) * s.rows + row) * s.words + tile / 32);
    warps = warps << 4 | word >> tile % 32 & 1;
  }
  return warps;
}

// What a tile scheduler says about one quarter of a step.
template <class Info>
struct Quarter {
  Info info;  // what the consumers read; the loader fills in `rows`, and merges the four quarters
  Piece piece;
  bool is_whole;  // the piece fills all four quarters
};

// A warp of the producer that loads steps. Several take turns, because one cannot issue the 16 copies of four quarters
// in time. Each of its quads looks after one step, so it prepares eight for the latency of one.
template <class Pipeline, class Streams>
class Loader {
 public:
  using Info = typename Pipeline::Info;

  __device__ Loader(Pipeline& pipeline, const Schedule& schedule, const Streams& streams)
      : pipeline_(pipeline), s_(schedule), streams_(streams) {}

  // Prefetches the work tile's stationary rows into L2. The consumers are still some steps away from this work tile,
  // so the rows are there when they load them.
  template <class... Stationary>
  __device__ void prefetch(const WorkTile& work, int groups, const Stationary&... stationary) const {
#pragma unroll
    for (int first = 0; first < 64 * Pipeline::kConsumers; first += kLanes * Pipeline::kLoaders) {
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

 protected:
  Pipeline& pipeline_;
  const Schedule& s_;

  static __device__ int warp() { return warp_index() % 4; }

  // A position counts the stages that have been filled.
  static __device__ int stage_of(uint32_t position) { return position % Pipeline::kStages; }

  // Waits until the consumers have released this position's stage.
  __device__ void acquire(uint32_t position) {
    pipeline_.empty[stage_of(position)].wait_parity(position / Pipeline::kStages % 2 ^ 1);
  }

  // The lane with `is_writer` writes `info`, and arrives on `done`, whose phase completes when `bytes` have landed.
  __device__ void publish(int stage, const Info& info, Mbarrier& done, int bytes, bool is_writer) {
    if (is_writer) {
      pipeline_.infos[stage] = info;
      done.arrive_expect_tx(bytes);
    }
    __syncwarp();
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

  // Loads the step of this quad into `stage`, once `acquire()` has returned. Every cycle from there to the copies adds
  // to their latency, so their operands are made uniform before it, and the step is published after them. `work.head`
  // is the streamed side's.
  template <class Acquire>
  __device__ void load_step(const WorkTile& work, const Quarter<Info>& own, int quad, int stage, Mbarrier& full,
                            Acquire acquire) {
    constexpr int kStepBytes = sizeof(pipeline_.stages[0]) + 64 * Pipeline::kStats * sizeof(float);
    const bool is_own = lane_index() / 4 == quad;
    const bool is_writer = lane_index() == 4 * quad;
    const bool is_whole = __shfl_sync(kAllLanes, own.is_whole, 4 * quad);
    const bool must_zero = has_key_mask() && __any_sync(kAllLanes, is_own && own.piece.rows != 0xffff);
    Mbarrier& done = must_zero ? pipeline_.landed[warp()] : full;
    Piece piece = piece_of_lane(own.piece, 4 * quad);

    acquire();
#pragma unroll 1
    for (int quarter = 0;; piece = piece_of_lane(own.piece, 4 * quad + quarter)) {
      load_piece(work, piece, quarter, is_whole, stage, done);
      if (is_whole || ++quarter == 4) break;
    }
    publish(stage, own.info, done, kStepBytes, is_writer);
    if constexpr (Streams::kReadsInPlace)
      if (must_zero) publish_without_hidden_rows(stage, full, is_writer);
  }

 private:
  const Streams& streams_;
  bool landed_parity_ = false;

  __device__ bool has_key_mask() const { return Streams::kReadsInPlace && s_.streamed; }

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

  // Returns another lane's piece, as far as a copy needs it.
  static __device__ Piece piece_of_lane(const Piece& own, int lane) {
    const auto of_lane = [&](int x) { return __shfl_sync(kAllLanes, x, lane); };
    return {of_lane(own.w), of_lane(own.h), of_lane(own.t), of_lane(own.map), 0, 0, of_lane(own.slot)};
  }

  // Issues the copies of one piece, from this quarter of the stage on: its rows of both streamed tensors, and their
  // statistics.
  __device__ void load_piece(const WorkTile& work, const Piece& piece, int quarter, bool is_whole, int stage,
                             Mbarrier& done) {
    if (!elect_sync()) return;
    streams_.load(pipeline_.stages[stage], quarter, work, piece, is_whole, done);
    if constexpr (Pipeline::kStats > 0) {
      const int64_t slot = int64_t(work.batch * s_.heads + work.head) * s_.slots + piece.slot;
      const int bytes = (is_whole ? 64 : 16) * Pipeline::kStats * sizeof(float);
      cp_async_bulk(pipeline_.stats[stage][8 * quarter], s_.stats + slot * Pipeline::kStats, bytes, done);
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
