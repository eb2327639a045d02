// The frame of the portable block-sparse kernels: which rows stream past a block, and how they reach shared memory.
//
// A block owns one stationary group. It scans the mask for the streamed quarters that any of its own four selects, and
// lists them in shared memory. Any two of them make a step. All threads gather a step's rows with `cp.async`, by token
// and so straight from raster order, while they compute the step before it.
//
// Two stages keep a block under 40 KiB, so that two fit the 100 KiB of SM86, SM89 and SM120. Registers are as tight:
// whatever the main loop does not need at every step lives in shared memory.
#pragma once
#include "block_sparse/schedule.cuh"
#include "tile.cuh"

// The two streamed tensors. The schedule's pieces are the quarters of their groups, in order.
struct Streams {
  Rows tensors[2];
  uint64_t token_bytes[2];  // their token strides again, which saves an instruction for each row
  const int* tokens;        // [piece_count, 16]: each slot's token, or -1
};

// Copies 16 bytes of a token's row. For a token of -1 it writes zeros and reads nothing.
__device__ inline void cp_async(uint32_t to, const void* from, int token) {
  asm volatile("{.reg .pred p; setp.lt.s32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}"
               ::"r"(to), "l"(from), "r"(token)
               : "memory");
}

__device__ inline void cp_async_word(int& to, const int* from) {
  const uint32_t address = __cvta_generic_to_shared(&to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
}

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

// What a kernel gets for each step.
template <int D>
struct Stage {
  SharedTile<D> tiles[2];
  float2 stats[kStep / 2][2];  // see block_sparse/backward.cuh; only the dk/dv kernel streams them
};

// How a kernel is cut. Each kernel takes the fastest cut that spills no register on any chip.
template <int held, int at_once, int blocks, bool hoists = false>
struct Config {
  static constexpr int kHeld = held;       // stationary quarters in a warp's registers
  static constexpr int kAtOnce = at_once;  // streamed rows whose scores are in registers together
  static constexpr int kBlocks = blocks;   // that must fit a multiprocessor's registers
  static constexpr bool kHoists = hoists;  // whether the copies' addresses may stay in registers
  static constexpr int kThreads = 4 / held * kLanes;
};

template <int D, class Config, bool kHasStats = false>
class Pipeline {
  static constexpr int kHeld = Config::kHeld;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kWarps = kThreads / kLanes;

 public:
  __device__ Pipeline(const Streams& streams, const Schedule& schedule)
      : streams_(streams), s_(schedule), shared_(shared_memory()) {
    if (threadIdx.x == 0) {
      const WorkTile work = shared_.work = WorkTile(s_, blockIdx.x, 1);
      shared_.group = work.group(s_, 0);
      shared_.heads[0] = streams.tensors[0].at<uint16_t>(work.batch, 0, work.head);
      shared_.heads[1] = streams.tensors[1].at<uint16_t>(work.batch, 0, work.head);
      shared_.stats = s_.stats + 2 * int64_t(work.batch * s_.heads + work.head) * s_.slots;
      shared_.is_poisoned = 0;
    }
    if (threadIdx.x < 2) shared_.list[threadIdx.x] = {0, 1, 0};
    __syncthreads();
  }

  // This lane's stationary rows in the warp's `held`-th quarter.
  __device__ LaneRows rows(int held) const {
    return LaneRows::of(s_, shared_.work, shared_.group, fresh_thread() / kLanes * kHeld + held);
  }

  // Whether a selected tile has a size out of range. It is known once `run` has returned.
  __device__ bool is_poisoned() const { return shared_.is_poisoned; }

  // Calls `consume(stage, visible, is_masked)` for each step in which the warp sees any row. `visible` is that of its
  // quarters. Most steps hide no row, and get a copy of the code without masking.
  template <class Consume>
  __device__ void run(Consume consume) {
    for (int scanned = 0; scanned < s_.piece_count / 4;) {
      // Step 0 is made of fillers: it only starts the copies of step 1.
      scan(scanned);
      thread_ = fresh_thread();
      fetch_tokens(1);
#pragma unroll 1
      for (int step = 0, has_next = true; has_next; ++step) {
        // This adds 0. ptxas would otherwise hoist all that follows from threadIdx.x out of the loop, and spill it.
        if (!Config::kHoists) asm("mad.hi.u32 %0, %1, 2, %2;" : "=r"(thread_) : "r"(step), "r"(threadIdx.x));

        // Wait for this step's rows and the next one's tokens. Past the barrier, every warp has left the step before.
        cp_async_wait_all();
        __syncthreads();
        uint32_t visible[kHeld];
#pragma unroll
        for (int held = 0; held < kHeld; ++held) visible[held] = visible_to(thread_ / kLanes * kHeld + held, step);
        has_next = __any_sync(kAllLanes, entry_in(step + 1).selectors());

        // Start the next step's copies, then compute this one.
        fetch_rows(step + 1);
        fetch_tokens(step + 2);
        const Stage<D>& stage = shared_.stages[step % 2u];
        if ((visible[0] & visible[kHeld - 1]) == ~0u) consume(stage, visible, false);
        else if (visible[0] | visible[kHeld - 1]) consume(stage, visible, true);
      }
      cp_async_wait_all();
    }
  }

 private:
  static constexpr int kListed = 1024;              // a row that selects more quarters takes several lists
  static constexpr int kRowsAtOnce = kThreads / 8;  // that the block's threads copy together
  static constexpr int kRowsEach = kStep / kRowsAtOnce;

  struct Shared {
    Listed list[2 + kListed + 6];  // between fillers, so that the main loop needs no prologue and no bounds
    Stage<D> stages[2];
    int tokens[4][kStep];  // of the latest steps' rows, or -1
    int found[2][kWarps];  // by each warp in a round of the scan; rounds alternate
    WorkTile work;
    int group;
    const void* heads[2];  // the head's first row in each streamed tensor
    const float* stats;    // and its statistics
    int is_poisoned;
  };

  const Streams& streams_;
  const Schedule& s_;
  Shared& shared_;
  uint32_t thread_;  // threadIdx.x: see `run`

  static __device__ Shared& shared_memory() {
    __shared__ Shared shared;
    return shared;
  }

  // Lists the selected quarters of the streamed groups from `scanned` on, for as long as a further round is sure to
  // fit. In a round each thread looks at one group.
  __device__ void scan(int& scanned) {
    const int4 own = __ldg(reinterpret_cast<const int4*>(s_.tiles) + shared_.group);
    const int groups = s_.piece_count / 4;
    const auto tiles_of = [&](int group) {
      return group < groups ? __ldg(reinterpret_cast<const int4*>(s_.piece_tiles) + group) : int4{-1, -1, -1, -1};
    };

    int count = 0;
    int4 next = tiles_of(scanned + threadIdx.x);
#pragma unroll 1
    for (; scanned < groups && count + 4 * kThreads <= kListed; scanned += kThreads) {
      const int tiles[4] = {next.x, next.y, next.z, next.w};
      next = tiles_of(scanned + kThreads + threadIdx.x);

      // Judge the thread's four quarters, and count those of the warp and of its lower lanes.
      Listed entries[4];
      int before = 0;
      int found = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        entries[i] = judge(own, tiles[i], 4 * (scanned + threadIdx.x) + i);
        const uint32_t lanes = __ballot_sync(kAllLanes, entries[i].selectors());
        before += __popc(lanes & ((1u << lane_index()) - 1));
        found += __popc(lanes);
      }

      // Add the counts of the lower warps, and append the quarters in order.
      int(&of_warps)[kWarps] = shared_.found[scanned / kThreads % 2];
      if (lane_index() == 0) of_warps[threadIdx.x / kLanes] = found;
      __syncthreads();
      before += 2 + count;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        before += warp < threadIdx.x / kLanes ? of_warps[warp] : 0;
        count += of_warps[warp];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (entries[i].selectors()) shared_.list[before++] = entries[i];
      count = uniform(count);  // or the compiler takes all later loops for divergent, and uses no uniform registers
    }

    if (threadIdx.x < 6) shared_.list[2 + count + threadIdx.x] = {0, 1, 0};
    __syncthreads();
  }

  // Returns the entry of a streamed quarter of `tile`. `own` holds the tiles of the stationary quarters.
  __device__ Listed judge(const int4& own, int tile, int quarter) const {
    const auto selects = [&](int row) -> uint32_t {
      if (row < 0 || tile < 0) return 0;
      const uint32_t* bits = s_.bits + (int64_t(shared_.work.mask) * s_.rows + row) * s_.words;
      return !s_.bits || __ldg(bits + tile / 32u) >> tile % 32u & 1;
    };
    const bool is_one_tile = own.x == own.w;  // the quarters of a tile are neighbours
    uint32_t selectors = selects(own.x);
    if (is_one_tile) selectors *= 15;
    else selectors |= selects(own.y) << 1 | selects(own.z) << 2 | selects(own.w) << 3;

    int rows = kQuarter;
    if (s_.sizes && selectors) {
      const uint32_t size = __ldg(s_.sizes + tile);
      if (size > s_.volume) atomicOr(&shared_.is_poisoned, 1);
      rows = min(int(min(size, s_.volume)) - (kQuarter * quarter & (s_.volume - 1)), kQuarter);
    }
    return {rows > 0 ? selectors : 0, rows, quarter};
  }

  __device__ uint32_t lane() const { return thread_ % kLanes; }

  // In every warp, lane i looks after row i of a step.
  __device__ Listed entry_in(int step) const { return shared_.list[2 * step + lane() / kQuarter]; }

  // Returns a bit for each of a step's rows that a stationary quarter sees.
  __device__ uint32_t visible_to(int quarter, int step) const {
    const bool is_there = shared_.tokens[step % 4u][lane()] >= 0;
    return __ballot_sync(kAllLanes, is_there & entry_in(step).selectors() >> quarter);
  }

  // The first warp looks up a step's tokens.
  __device__ void fetch_tokens(int step) const {
    if (thread_ >= kStep) return;
    const Listed entry = entry_in(step);
    const int row = lane() % kQuarter;
    int& token = shared_.tokens[step % 4u][thread_];
    if (entry.selectors() && row <= entry.last_row()) cp_async_word(token, streams_.tokens + entry.first_slot() + row);
    else token = -1;
  }

  // Starts the copies of a step. Rows that do not exist arrive as zeros, since their memory may hold NaN.
  __device__ void fetch_rows(int step) const {
    Stage<D>& stage = shared_.stages[step % 2u];
    const int chunk = thread_ % 8;  // eight threads copy each 128 bytes of a row
    const uint4* heads[2] = {static_cast<const uint4*>(shared_.heads[0]) + chunk,
                             static_cast<const uint4*>(shared_.heads[1]) + chunk};
    int tokens[kRowsEach];
#pragma unroll
    for (int n = 0; n < kRowsEach; ++n) tokens[n] = shared_.tokens[step % 4u][thread_ / 8 + n * kRowsAtOnce];
    const uint32_t first = stage.tiles[0].address(thread_ / 8, chunk);
#pragma unroll
    for (int n = 0; n < kRowsEach; ++n) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const char* row = reinterpret_cast<const char*>(heads[i]) + uint32_t(tokens[n]) * streams_.token_bytes[i];
        const uint32_t to = first + i * sizeof(SharedTile<D>) + n * kRowsAtOnce * kRowBytes;
#pragma unroll
        for (int slab = 0; slab < D / 64; ++slab) cp_async(to + slab * kSlabBytes, row + slab * kRowBytes, tokens[n]);
      }
    }

    // Eight lanes of the second warp copy each quarter's statistics.
    if (kHasStats && thread_ / kLanes == 1 && lane() % kQuarter < 8) {
      const Listed entry = entry_in(step);
      const uint32_t to = __cvta_generic_to_shared(stage.stats[lane() / kQuarter * 8 + chunk]);
      cp_async(to, shared_.stats + 2 * entry.first_slot() + 4 * chunk, entry.selectors() - 1);
    }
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
#define TW_PORTABLE_KERNELS(name, function, D, ...)                 \
  using name##_config_##D = Config<__VA_ARGS__>;                    \
  TW_PORTABLE_KERNEL(name, function, bf16, D, name##_config_##D)    \
  TW_PORTABLE_KERNEL(name, function, fp16, D, name##_config_##D)
