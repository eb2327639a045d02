// How the rows that a block has listed reach the shared memory of the portable 16-bit kernels.
//
// Any two listed quarters make a step. All threads gather a step's rows with `cp.async`, by token and so straight from
// raster order, while they compute the step before it.
//
// Two stages keep a block under 40 KiB, so that two fit the 100 KiB of SM86, SM89 and SM120. Registers are as tight:
// whatever the main loop does not need at every step lives in shared memory.
#pragma once
#include "block_sparse/summaries.cuh"
#include "tile.cuh"

// The two streamed tensors.
struct Streams {
  Rows tensors[2];
  uint64_t token_bytes[2];  // their token strides again, which saves an instruction for each row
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

// What a kernel gets for each step.
template <int D>
struct Stage {
  SharedTile<D> tiles[2];
  float2 stats[kStep / 2][2];  // see block_sparse/backward.cuh; only the dk/dv kernel streams them
};

// What a kernel needs of the streamed side beside its rows.
enum class Extra { kNothing, kStats, kBiases };

template <int D, class Config, Extra kExtra = Extra::kNothing>
class Pipeline {
  static constexpr int kHeld = Config::kHeld;
  static constexpr int kThreads = Config::kThreads;

 public:
  __device__ Pipeline(const Streams& streams, const Schedule& schedule)
      : streams_(streams), s_(schedule), shared_(shared_memory()) {
    shared_.list.init(s_, s_.streamed_batch);
    if (threadIdx.x == 0) {
      const WorkTile work = shared_.list.work;
      shared_.heads[0] = streams.tensors[0].at<uint16_t>(work.batch, 0, work.streamed_head(s_));
      shared_.heads[1] = streams.tensors[1].at<uint16_t>(work.batch, 0, work.streamed_head(s_));
      shared_.stats = s_.stats + 2 * int64_t(work.batch * s_.heads + work.head) * s_.slots;
      if (kExtra == Extra::kBiases) shared_.summaries = SummaryBiases(s_, work.batch, work.head, shared_.list.group);
    }
    __syncthreads();
  }

  // Returns this lane's stationary rows in the warp's `held`-th quarter.
  __device__ LaneRows rows(int held) const {
    return LaneRows::of(s_, shared_.list.work, shared_.list.group, fresh_thread() / kLanes * kHeld + held);
  }

  // Whether a selected tile has a size out of range. It is known once `run` has returned.
  __device__ bool is_poisoned() const { return shared_.list.is_poisoned; }

  // Calls `consume(stage, visible, is_masked)` for each step in which the warp sees any row. `visible` has the rows
  // that each of its quarters sees. Most steps hide no row and have no biases, and get a copy of the code with no mask.
  template <class Consume>
  __device__ void run(Consume consume) {
    for (int scanned = 0; scanned < s_.piece_count / 4;) {
      // Step 0 is made of fillers: it only starts the copies of step 1.
      shared_.list.scan(s_, scanned);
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
        const bool has_biases = kExtra == Extra::kBiases && __any_sync(kAllLanes, is_summary(step));
        bias_ = has_biases && is_summary(step) ? shared_.summaries.of(s_, summary_in(step)) : 0;
        if ((visible[0] & visible[kHeld - 1]) == ~0u && !has_biases) consume(stage, visible, false);
        else if (visible[0] | visible[kHeld - 1]) consume(stage, visible, true);
      }
      cp_async_wait_all();
    }
  }

  // Returns, in lane i, the bias of the current step's row i. A step with biases always counts as masked.
  __device__ float bias() const { return bias_; }

 private:
  static constexpr int kRowsAtOnce = kThreads / 8;  // how many rows the block's threads copy together
  static constexpr int kRowsEach = kStep / kRowsAtOnce;

  struct Shared {
    QuarterList<kThreads, 2, 6> list;
    Stage<D> stages[2];
    int tokens[4][kStep];  // each row's token, or -1, in the latest four steps
    const void* heads[2];  // the head's first row in each streamed tensor
    const float* stats;    // and its statistics
    SummaryBiases summaries;
  };

  const Streams& streams_;
  const Schedule& s_;
  Shared& shared_;
  uint32_t thread_;  // threadIdx.x: see `run`
  float bias_;

  static __device__ Shared& shared_memory() {
    __shared__ Shared shared;
    return shared;
  }

  __device__ uint32_t lane() const { return thread_ % kLanes; }

  // In every warp, lane i looks after row i of a step.
  __device__ Listed entry_in(int step) const { return shared_.list.entries[2 * step + lane() / kQuarter]; }

  // Returns the number of the summary in this lane's row. It means something only if `is_summary`.
  __device__ uint32_t summary_in(int step) const {
    return entry_in(step).first_slot() - kQuarter * shared_.list.first_quarter + lane() % kQuarter;
  }
  __device__ bool is_summary(int step) const {
    return entry_in(step).selectors() && summary_in(step) < 64 * s_.summary_groups;
  }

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
    if (entry.selectors() && row <= entry.last_row()) cp_async_word(token, s_.streamed + entry.first_slot() + row);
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
    if (kExtra == Extra::kStats && thread_ / kLanes == 1 && lane() % kQuarter < 8) {
      const Listed entry = entry_in(step);
      const uint32_t to = __cvta_generic_to_shared(stage.stats[lane() / kQuarter * 8 + chunk]);
      cp_async(to, shared_.stats + 2 * entry.first_slot() + 4 * chunk, entry.selectors() - 1);
    }
  }
};
