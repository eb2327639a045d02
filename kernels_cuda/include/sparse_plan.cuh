// Turns the mask rows of an item into steps, a window of pieces at a time.
//
// A piece's audience is the first consumer, the second, or both, and then it is fetched once.
// Shared steps come first. The others are dealt evenly, so that neither consumer idles behind a run of the other's.
// Any lane can work out any step by itself, so a warp plans eight steps for the latency of one.
#pragma once
#include "sparse_ring.cuh"

class Plan {
 public:
  static constexpr int kWindow = 31 * 32;  // a word of bits in all lanes but the last, so that a count has 10 bits
  static_assert(kWindow % 2 == 0, "see Reader::next_of_pair");

  struct Choice {
    int piece, audience;
    bool is_whole, is_filler;
  };
  struct Successor {
    int step, audience;
  };

  __device__ Plan(const Schedule& s, const Item& item)
      : s_(s), mask_(item.mask), row_(__ldg(s.tiles + 4 * item.group(s, lane_index() / 4 % 2) + lane_index() % 4)) {}

  __device__ bool is_last() const { return first_ + kWindow >= s_.piece_count; }

  // Bit 4 * w is set if consumer warp w selects the tile. All lanes call it.
  __device__ uint32_t selectors(int tile) const {
    uint32_t found = 0;
#pragma unroll 4
    for (int warp = 0; warp < 4 * kConsumers; ++warp) {
      const int row = __shfl_sync(kAllLanes, row_, warp);
      uint32_t word = (row | tile) < 0 ? 0 : ~0u;
      if (word && s_.bits) word = __ldg(s_.bits + (int64_t(mask_) * s_.rows + row) * s_.words + tile / 32u);
      found |= (word >> tile % 32u & 1) << 4 * warp;
    }
    return found;
  }

  // The whole producer warpgroup reads the window that starts at piece `first`. Returns its number of steps.
  __device__ int scan(int first, uint32_t (&exchange)[kConsumers][32]) {
    first_ = first;
#pragma unroll 1
    for (int word = warp_index() % 4 * kBatch; word < 32; word += 4 * kBatch) {
      const uint32_t found = audiences(32 * word + lane_index());
#pragma unroll
      for (int i = 0; i < kConsumers * kBatch; ++i) {
        const uint32_t selected = __ballot_sync(kAllLanes, found >> i & 1);
        if (lane_index() == 0) exchange[i / kBatch][word + i % kBatch] = selected;
      }
    }
    sync_warpgroup(kConsumers);
    a_ = exchange[0][lane_index()], b_ = exchange[1][lane_index()];
    sync_warpgroup(kConsumers);

    const uint32_t own = counts(~0u);
    before_ = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t lower = __shfl_up_sync(kAllLanes, before_, distance);
      if (lane_index() >= distance) before_ += lower;
    }
    before_ -= own;
    totals_ = __reduce_add_sync(kAllLanes, own);
    const uint32_t whole_bits = __funnelshift_lc(~0u, 0, max(s_.wholes - first - 32 * lane_index(), 0));
    wholes_ = __reduce_add_sync(kAllLanes, counts(whole_bits));
    return steps(0) + steps(1) + steps(kBoth);
  }

  // One quarter of one step. A step that is short of quarters repeats its first, so that no stale row is multiplied.
  __device__ Choice choose(uint32_t step, int quarter) const {
    int audience = kBoth;
    if (step >= steps(kBoth)) {
      const uint32_t rest = step - steps(kBoth), share = steps(0), all = share + steps(1);
      const uint32_t dealt = rest * share / all;
      audience = (rest + 1) * share >= (dealt + 1) * all ? 0 : 1;
      step = audience == 0 ? dealt : rest - dealt;
    }
    const uint32_t wholes = field(wholes_, audience), rank = step < wholes ? step : wholes + 4 * (step - wholes);
    const bool is_whole = step < wholes, is_filler = !is_whole && rank + quarter >= field(totals_, audience);
    return {find(audience, is_whole || is_filler ? rank : rank + quarter), audience, is_whole, is_filler};
  }

  // A consumer's first step from `step` on. With none left, the step just past the window, whose audience is both.
  __device__ Successor successor(uint32_t step, int consumer) const {
    if (step < steps(kBoth)) return {int(step), kBoth};
    const uint32_t rest = step - steps(kBoth), all = steps(0) + steps(1), own = steps(consumer);
    const uint32_t dealt = rest * steps(0) / max(all, 1), done = consumer ? rest - dealt : dealt;
    if (done == own) return {int(steps(kBoth) + all), kBoth};
    return {int(steps(kBoth) + (done * all + (consumer ? 0 : all - 1)) / own), consumer};
  }

 private:
  static constexpr int kBatch = 4;  // more would not fit the producer's 40 registers

  const Schedule& s_;
  const int mask_, row_;  // row: in lane i, the tile of consumer warp i % 8
  int first_;
  uint32_t a_, b_;                     // which of this lane's 32 pieces each consumer selects
  uint32_t before_, totals_, wholes_;  // counts by audience: in lower lanes, in the window, and of its wholes

  static __device__ uint32_t field(uint32_t counts, int audience) { return counts >> 10 * audience & 1023; }

  __device__ uint32_t counts(uint32_t among) const {
    return __popc(a_ & ~b_ & among) | __popc(~a_ & b_ & among) << 10 | __popc(a_ & b_ & among) << 20;
  }

  __device__ uint32_t steps(int audience) const {
    return (field(totals_, audience) + 3 * field(wholes_, audience) + 3) / 4;
  }

  // The tiles of the window's pieces `index + 32 i`, or -1 for those not in use: with `sizes`, the table lists each
  // 64 rows both as a whole and as quarters.
  __device__ void tiles_of(int (&tiles)[kBatch], int index) const {
    const auto piece = [&](int i) { return min(first_ + index + 32 * i, s_.piece_count - 1); };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) tiles[i] = __ldg(s_.piece_tiles + piece(i));
    if (s_.sizes) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int rank = __ldg(&s_.pieces[piece(i)].rank), size = min(uint32_t(__ldg(s_.sizes + tiles[i])), s_.volume);
        const bool is_whole = piece(i) < s_.wholes, is_full = size > (rank | 63);
        if ((is_whole != is_full) | (size <= rank)) tiles[i] = -1;
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (index + 32 * i >= min(kWindow, s_.piece_count - first_)) tiles[i] = -1;
  }

  // Bit `kBatch * consumer + i` is set if any warp of that consumer selects piece `index + 32 i`. All lanes call it.
  // Each load is a round trip to L2, so they go in batches, and warps that share a tile share theirs.
  __device__ uint32_t audiences(int index) const {
    int tiles[kBatch];
    tiles_of(tiles, index);
    const bool is_repeat = (__shfl_up_sync(kAllLanes, row_, 1) == row_) & (lane_index() % 4 != 0);
    uint32_t found = 0;
#pragma unroll 1
    for (uint32_t warps = __ballot_sync(kAllLanes, row_ >= 0 && !is_repeat) & 0xff; warps; warps &= warps - 1) {
      const int warp = __ffs(warps) - 1;
      const uint32_t* row = s_.bits + (int64_t(mask_) * s_.rows + __shfl_sync(kAllLanes, row_, warp)) * s_.words;
      uint32_t selected = (1 << kBatch) - 1;
      if (s_.bits) {
        selected = 0;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) selected |= (__ldg(row + max(tiles[i], 0) / 32u) >> tiles[i] % 32u & 1) << i;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) selected &= ~((tiles[i] < 0) << i);
      found |= selected << warp / 4 * kBatch;
    }
    return found;
  }

  // The piece of this rank among its audience: a binary search over the lanes, then one over a word's bits.
  __device__ int find(int audience, uint32_t rank) const {
    int word = 0, bit = 0;
#pragma unroll
    for (int half = 16; half; half /= 2)
      word += field(__shfl_sync(kAllLanes, before_, word + half), audience) <= rank ? half : 0;
    rank -= field(__shfl_sync(kAllLanes, before_, word), audience);
    const uint32_t a = __shfl_sync(kAllLanes, a_, word), b = __shfl_sync(kAllLanes, b_, word);
    const uint32_t bits = (audience == 1 ? ~a : a) & (audience == 0 ? ~b : b);
#pragma unroll
    for (int half = 16; half; half /= 2) bit += __popc(bits << (32 - bit - half)) <= rank ? half : 0;
    return first_ + 32 * word + bit;
  }
};
