// The producer warpgroup of the block-sparse kernels: it turns mask rows into steps, and fetches them.
//
// A piece that both consumers select is fetched once. Pieces are sorted by exactly which consumers select them, and
// these kinds take turns, so that no consumer idles behind a run of another's steps. The four warps all follow the
// same plan and each fetches every fourth step, since one warp cannot issue the 16 copies of four quarters in time.
#pragma once
#include "sparse_ring.cuh"

template <class Ring>
class Producer {
 public:
  __device__ Producer(Ring& ring, const Schedule& schedule, const Streams& streams)
      : ring_(ring), s_(schedule), streams_(streams), turn_(warp_index() % 4) {}

  __device__ void run() {
    for (int index = blockIdx.x; index < s_.items; index = take_item()) {
      announce(index);
      const Item item(s_, index);
      row_ = __ldg(s_.tiles + 4 * item.group(s_, lane() / 16) + lane() / 4 % 4);
      for (int first = 0; first < s_.piece_count; first += kWindow) scan(item, first), drain(item, first);
    }
    announce(-1);
  }

 private:
  static constexpr int kWindow = 32 * 32;  // pieces planned at once: a word of bits in each lane

  Ring& ring_;
  const Schedule& s_;
  const Streams& streams_;
  Cursor<Ring::kStages> at_;
  int turn_;                       // steps until this warp's own
  int row_;                        // in lane i, the tile of consumer warp i / 4
  uint32_t pending_[kConsumers];  // the window's pieces that each consumer still waits for

  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ void sync() { sync_warpgroup(kConsumers); }

  __device__ int take_item() {
    if (threadIdx.x % kWarpgroup == 0) ring_.item = gridDim.x + atomicAdd(s_.counter, 1);
    sync();
    return uniform(ring_.item);
  }

  __device__ bool selects(const Item& item, int row, int tile) const {
    if (row < 0 || tile < 0) return false;
    return !s_.bits || __ldg(s_.bits + (int64_t(item.mask) * s_.rows + row) * s_.words + tile / 32u) >> tile % 32u & 1;
  }

  // With `sizes` the table lists each 64 rows both as a whole and as quarters. This gives -1 for those not in use.
  __device__ int tile_of(int piece) const {
    if (piece >= s_.piece_count) return -1;
    const int tile = __ldg(s_.piece_tiles + piece);
    if (!s_.sizes) return tile;
    const int size = min(uint32_t(__ldg(s_.sizes + tile)), s_.volume), rank = __ldg(&s_.pieces[piece].rank);
    const bool is_full = size > (rank | 63);
    return (piece < s_.wholes ? is_full : !is_full && size > rank) ? tile : -1;
  }

  __device__ void scan(const Item& item, int first) {
    constexpr int kBatch = 2;
#pragma unroll 1
    for (int word = threadIdx.x / 32 % 4 * kBatch; word < 32; word += 4 * kBatch) {
      int tiles[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) tiles[i] = tile_of(first + 32 * (word + i) + lane());
      uint32_t found = 0;
#pragma unroll 2
      for (int warp = 0; warp < 4 * kConsumers; ++warp) {
        const int row = __shfl_sync(kAllLanes, row_, 4 * warp);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) found |= uint32_t(selects(item, row, tiles[i])) << (warp / 4 * kBatch + i);
      }
#pragma unroll
      for (int i = 0; i < kConsumers * kBatch; ++i) {
        const uint32_t pieces = __ballot_sync(kAllLanes, found >> i & 1);
        if (lane() == 0) ring_.window[i / kBatch][word + i % kBatch] = pieces;
      }
    }
    sync();
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) pending_[consumer] = ring_.window[consumer][lane()];
    sync();
  }

  // Takes the window's first piece that exactly the consumers in `kind` select. Negative if there is none.
  __device__ int pop(int kind) {
    uint32_t word = ~0u;
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) word &= kind >> i & 1 ? pending_[i] : ~pending_[i];
    const int piece = __reduce_min_sync(kAllLanes, word ? 32u * lane() + __ffs(word) - 1 : ~0u);
#pragma unroll
    for (uint32_t& pending : pending_) pending &= piece >> 5 == lane() ? ~(word & -word) : ~0u;
    return piece;
  }

  __device__ void drain(const Item& item, int first) {
    constexpr int kKinds = (1 << kConsumers) - 1;
#pragma unroll 1
    for (int kind = kKinds, misses = 0; misses < kKinds; kind = kind == 1 ? kKinds : kind - 1) {
      int piece = pop(kind);
      misses = piece < 0 ? misses + 1 : 0;
      if (piece < 0) continue;
      const bool is_whole = first + piece < s_.wholes;
      bool is_filler = false;  // a step that is short of quarters repeats its first, so that no stale row is multiplied
#pragma unroll 1
      for (int quarter = 1; quarter < 4 && !is_whole; ++quarter) {
        const int next = pop(kind);
        if (lane() % 4 == quarter) is_filler = next < 0, piece = is_filler ? piece : next;
      }
      if (turn_ == 0) fetch(item, first + piece, is_whole, is_filler);
      advance();
    }
  }

  // Lane i looks after quarter i % 4.
  __device__ void fetch(const Item& item, int index, bool is_whole, bool is_filler) {
    Piece piece = s_.pieces[index];
    Step step = {};
    if (s_.sizes) {
      const int size = __ldg(s_.sizes + piece.tile);
      if (uint32_t(size) > s_.volume) step.kind = Step::kPoisoned, piece.rows = 0;
      else piece.w = min(size - piece.rank - 16, 0), piece.rows = 0xffff << -piece.w & 0xffff;
    }
    step.chosen = __ballot_sync(kAllLanes, !is_filler && selects(item, row_, piece.tile));
    step.rows[0] = piece.rows | __shfl_down_sync(kAllLanes, piece.rows, 1) << 16;
    step.rows[1] = __shfl_down_sync(kAllLanes, step.rows[0], 2);
    publish(step, sizeof(ring_.tiles[0]) + Ring::kStats * sizeof(ring_.stats[0]));
    if (lane() < (is_whole ? 1 : 4)) {
      Barrier& full = ring_.full[at_.stage];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int head = item.batch * streams_.batch[i] + item.head * streams_.head[i];
#pragma unroll
        for (int slab = 0; slab < Ring::D / 64; ++slab)
          copy_box(ring_.tiles[at_.stage][i].slabs[slab][16 * lane()], streams_.maps[i][piece.map], 64 * slab, piece.w,
                   piece.h, piece.t, head, full);
      }
      if constexpr (Ring::kStats) {
        const float2* stats = s_.stats + int64_t(item.batch * s_.heads + item.head) * s_.slots + piece.slot;
        copy_bytes(ring_.stats[at_.stage] + 16 * lane(), stats, (is_whole ? 64 : 16) * sizeof(float2), full);
      }
    }
    __syncwarp();
  }

  __device__ void announce(int index) {
    if (turn_ == 0) publish({Step::kHeader, 0, {uint32_t(index), 0}}, 0);
    advance();
  }

  __device__ void publish(const Step& step, int bytes) {
    ring_.empty[at_.stage].wait(at_.phase ^ 1);
    if (lane() == 0) ring_.steps[at_.stage] = step, ring_.full[at_.stage].arrive_expecting(bytes);
    __syncwarp();
  }

  __device__ void advance() { at_.advance(), turn_ = (turn_ + 3) % 4; }
};

// The body of a block-sparse kernel: the last warpgroup produces, and the others run `consume`.
template <class Ring, class Consume>
__device__ inline void run_roles(Ring& ring, const Schedule& schedule, const Streams& streams, Consume consume) {
  ring.init();
  if (warp_index() / 4 == kConsumers) {
    give_registers<40>();
    Producer<Ring>(ring, schedule, streams).run();
  } else {
    take_registers<232>();
    consume();
  }
}

// Defines the kernels NAME_bf16_64 to NAME_fp16_128, which call NAME<T, D>.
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
