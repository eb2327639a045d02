// The frame of the portable block-sparse kernels: what a block owns, and which rows stream past it.
//
// A block owns one stationary group. It scans the mask for the streamed quarters that any of its own four selects, and
// lists them in shared memory. The schedule's pieces are the quarters of the streamed groups, in order.
#pragma once
#include "block_sparse/schedule.cuh"

constexpr int kQuarter = 16;  // rows

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// An entry of a block's list. With no selectors it is a filler, which reads nothing.
struct Listed {
  uint32_t word;

  Listed() = default;
  __device__ Listed(uint32_t selectors, int rows, int quarter)
      : word(selectors << 28 | quarter << 4 | (rows - 1) & 15) {}

  __device__ uint32_t selectors() const { return word >> 28; }          // the stationary quarters that select it
  __device__ uint32_t first_slot() const { return word & 0x0ffffff0; }  // among the streamed groups
  __device__ uint32_t last_row() const { return word & 15; }            // later rows lie past the tile's size
};

// How a kernel is cut. Each kernel takes the fastest cut that spills no register on any chip.
template <int held, int at_once, int blocks, bool hoists = false>
struct Config {
  static constexpr int kHeld = held;       // stationary quarters in a warp's registers
  static constexpr int kAtOnce = at_once;  // streamed rows whose scores are in registers together
  static constexpr int kBlocks = blocks;   // how many blocks must fit a multiprocessor's registers
  static constexpr bool kHoists = hoists;  // whether the copies' addresses may stay in registers
  static constexpr int kThreads = 4 / held * kLanes;
};

// A block's list, in shared memory. Fillers stand around the entries, so a main loop needs no prologue and no bounds.
template <int kThreads, int kFillersBefore, int kFillersAfter>
struct QuarterList {
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kListed = 1024;  // a row that selects more quarters takes several lists

  alignas(16) Listed entries[kFillersBefore + kListed + kFillersAfter];
  int found_by_warps[2][kWarps];  // each warp's count in an iteration of `scan`, double-buffered
  WorkTile work;
  int group;
  int first_quarter;  // the number that the entries give the first streamed quarter
  int is_poisoned;    // whether a selected tile has a size out of range

  // The entries' slots count on by `sample_slots` with each sample. A barrier must follow, before which only thread 0
  // may read the members.
  __device__ void init(const Schedule& s, int sample_slots = 0) {
    if (threadIdx.x == 0) {
      work = WorkTile(s, blockIdx.x, 1);
      group = work.group(s, 0);
      is_poisoned = 0;
      first_quarter = work.batch * sample_slots / kQuarter;
    }
    if (int(threadIdx.x) < kFillersBefore) entries[threadIdx.x] = {0, 1, 0};
  }

  // Lists the selected quarters of the streamed groups from `scanned` on, for as long as a further iteration is sure
  // to fit. In an iteration each thread looks at one group.
  __device__ void scan(const Schedule& s, int& scanned) {
    const int4 own = __ldg(reinterpret_cast<const int4*>(s.tiles) + group);
    const int groups = s.piece_count / 4;
    const auto tiles_of = [&](int index) {
      return index < groups ? __ldg(reinterpret_cast<const int4*>(s.piece_tiles) + index) : int4{-1, -1, -1, -1};
    };

    int count = 0;
    int4 next = tiles_of(scanned + threadIdx.x);
#pragma unroll 1
    for (; scanned < groups && count + 4 * kThreads <= kListed; scanned += kThreads) {
      const int tiles[4] = {next.x, next.y, next.z, next.w};
      next = tiles_of(scanned + kThreads + threadIdx.x);

      // Judge the thread's four quarters, and count those of the warp and of its lower lanes.
      Listed judged[4];
      int before = 0;
      int found = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        judged[i] = judge(s, own, tiles[i], first_quarter + 4 * (scanned + threadIdx.x) + i);
        const uint32_t lanes = __ballot_sync(kAllLanes, judged[i].selectors());
        before += count_lower_lanes(lanes);
        found += __popc(lanes);
      }

      // Add the counts of the lower warps, and append the quarters in order.
      int(&of_warps)[kWarps] = found_by_warps[scanned / kThreads % 2];
      if (lane_index() == 0) of_warps[threadIdx.x / kLanes] = found;
      __syncthreads();
      before += kFillersBefore + count;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        before += warp < threadIdx.x / kLanes ? of_warps[warp] : 0;
        count += of_warps[warp];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (judged[i].selectors()) entries[before++] = judged[i];
      count = uniform(count);  // or the compiler takes all later loops for divergent, and uses no uniform registers
    }

    if (threadIdx.x < kFillersAfter) entries[kFillersBefore + count + threadIdx.x] = {0, 1, 0};
    __syncthreads();
  }

  // Returns the entry of a streamed quarter of `tile`. `own` holds the tiles of the stationary quarters.
  __device__ Listed judge(const Schedule& s, const int4& own, int tile, int quarter) {
    const auto selects = [&](int row) -> uint32_t {
      if (row < 0 || tile < 0) return 0;
      const uint32_t* bits = s.bits + (int64_t(work.mask) * s.rows + row) * s.words;
      return !s.bits || __ldg(bits + tile / 32u) >> tile % 32u & 1;
    };
    const bool is_one_tile = own.x == own.w;  // the quarters of a tile are neighbours
    uint32_t selectors = selects(own.x);
    if (is_one_tile) selectors *= 15;
    else selectors |= selects(own.y) << 1 | selects(own.z) << 2 | selects(own.w) << 3;

    int rows = kQuarter;
    if (s.sizes && selectors) {
      const uint32_t size = __ldg(s.sizes + tile);
      if (size > s.volume) atomicOr(&is_poisoned, 1);
      rows = min(int(min(size, s.volume)) - (kQuarter * quarter & (s.volume - 1)), kQuarter);
    }
    return {rows > 0 ? selectors : 0, rows, quarter};
  }
};

// Defines the kernel NAME_T_D, which calls FUNCTION<T, D, CONFIG>.
#define TW_PORTABLE_KERNEL(name, function, T, D, config)                                            \
  extern "C" __global__ __launch_bounds__(config::kThreads, config::kBlocks) void name##_##T##_##D( \
      const __grid_constant__ Streams streams, const __grid_constant__ Schedule schedule,           \
      const __grid_constant__ Params params) {                                                      \
    function<T, D, config>(streams, schedule, params);                                              \
  }

// Defines it for both types. The last arguments are those of Config.
#define TW_PORTABLE_KERNELS(name, function, D, ...)              \
  using name##_config_##D = Config<__VA_ARGS__>;                 \
  TW_PORTABLE_KERNEL(name, function, bf16, D, name##_config_##D) \
  TW_PORTABLE_KERNEL(name, function, fp16, D, name##_config_##D)
