// Turns the pieces that an item selects into steps, a window of them at a time.
//
// A piece's audience is the first consumer, the second, or both, and then it is fetched once.
// Shared steps come first. The others are dealt evenly, so that neither consumer idles behind a run of the other's.
// Any lane can work out any step by itself, so a warp plans eight steps for the latency of one.
#pragma once
#include "indices.cuh"
#include "ring.cuh"

class Plan {
 public:
  // A lane reads its share of a window in runs of four words. A window's end stalls the ring and unbalances the
  // consumers, so it is wide: a video of 750,000 tokens has one.
  static constexpr int kRun = 4 * 32, kMaxRuns = 4, kWindow = kLanes * kMaxRuns * kRun;
  static_assert(kWindow % 2 == 0, "see Reader::next_of_pair");

  struct Choice {
    int piece, audience;
    bool is_whole, is_filler;
  };
  struct Successor {
    int step, audience;
  };

  __device__ Plan(const Schedule& s, const Item& item)
      : s_(s), mask_(item.mask), turn_(item.turn(0)),
        row_(__ldg(s.tiles + 4 * item.group(s, lane_index() / 4 % 2) + quad_lane())) {}

  __device__ bool is_last() const { return first_ + kWindow >= s_.piece_count; }

  // Goes to the window that starts at piece `first`, and returns its number of steps. All lanes call it.
  __device__ int open(int first) {
    first_ = first;
    wholes_ = total(count_below(s_.wholes));
    const Counts own = count_below(s_.piece_count);
    totals_ = total(own), before_ = own;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Counts lower = __shfl_up_sync(kAllLanes, before_, distance);
      if (lane_index() >= distance) before_ += lower;
    }
    before_ -= own;
    return steps(0) + steps(1) + steps(kBoth);
  }

  // Bit 4 * w is set if consumer warp w selects the chosen piece, of this tile. All lanes call it.
  __device__ uint32_t selectors(const Choice& choice, int tile) const {
    // Where each group is of one tile, the audience says it all.
    const int first_row = __shfl_sync(kAllLanes, row_, lane_index() / 4 * 4);
    const bool is_mixed = __any_sync(kAllLanes, row_ >= 0 && row_ != first_row) && s_.bits;
    uint32_t found = 0;
#pragma unroll 4
    for (int warp = 0; warp < 4 * kConsumers; ++warp) {
      const int row = __shfl_sync(kAllLanes, row_, warp);
      uint32_t word = row < 0 || choice.is_filler || choice.audience == 1 - warp / 4 ? 0 : ~0u;
      if (word && is_mixed) word = __ldg(s_.bits + (int64_t(mask_) * s_.rows + row) * s_.words + tile / 32u);
      found |= (word >> tile % 32u & 1) << 4 * warp;
    }
    return found;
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
  using Counts = uint64_t;  // 16 bits for each audience
  static_assert(kWindow < 1 << 16);

  const Schedule& s_;
  const int mask_, turn_, row_;  // turn: the first consumer's. row: in lane i, the tile of consumer warp i % 8
  int first_;
  Counts before_, totals_, wholes_;  // in lower lanes, in the window, and of its wholes

  static __device__ uint32_t field(Counts counts, int audience) { return counts >> 16 * audience & 0xffff; }

  static __device__ Counts total(Counts own) {
    const Counts high = __reduce_add_sync(kAllLanes, uint32_t(own >> 32));
    return high << 32 | __reduce_add_sync(kAllLanes, uint32_t(own));
  }

  __device__ uint32_t steps(int audience) const {
    return (field(totals_, audience) + 3 * field(wholes_, audience) + 3) / 4;
  }

  // Calls `use(piece, a, b)` for each word of a lane's share: which of the 32 pieces from `piece` on each consumer
  // selects. Bits past the last piece mean nothing. All lanes call it.
  template <class Use>
  __device__ void each_word(int lane, Use use) const {
    const int share = min(ceil_div(s_.piece_count, kLanes * kRun), kMaxRuns) * kRun, start = first_ + lane * share;
#pragma unroll 1
    for (int offset = 0; offset < share; offset += kRun) {
      const int piece = start + offset;
      const uint4 a = run(0, piece), b = run(1, piece);
      use(piece, a.x, b.x), use(piece + 32, a.y, b.y), use(piece + 64, a.z, b.z), use(piece + 96, a.w, b.w);
    }
  }

  __device__ uint4 run(int consumer, int piece) const {
    if (!s_.selected) {
      const uint32_t all = __shfl_sync(kAllLanes, row_, 4 * consumer) < 0 ? 0 : ~0u;
      return {all, all, all, all};
    }
    const int64_t row = int64_t(mask_) * s_.launch_groups + turn_ + consumer;
    return __ldg(reinterpret_cast<const uint4*>(s_.selected + row * s_.selected_words) +
                 uint32_t(min(piece, s_.piece_count - 1)) / kRun);
  }

  // Of this lane's pieces before `end`.
  __device__ Counts count_below(int end) const {
    uint32_t alone = 0, both = 0;
    each_word(lane_index(), [&](int piece, uint32_t a, uint32_t b) {
      const uint32_t among = __funnelshift_lc(~0u, 0, max(end - piece, 0));
      alone += __popc(a & ~b & among) | __popc(~a & b & among) << 16, both += __popc(a & b & among);
    });
    return Counts{both} << 32 | alone;
  }

  // The piece of this rank among its audience: a binary search over the lanes, a walk over that lane's words, and a
  // binary search over one word's bits.
  __device__ int find(int audience, uint32_t rank) const {
    const auto before = [&](int lane) { return field(__shfl_sync(kAllLanes, before_, lane), audience); };
    int lane = 0, bit = 0;
#pragma unroll
    for (int half = 16; half; half /= 2) lane += before(lane + half) <= rank ? half : 0;

    int left = rank - before(lane), first = 0;
    uint32_t word = 0;
    each_word(lane, [&](int piece, uint32_t a, uint32_t b) {
      const uint32_t bits = (audience == 1 ? ~a : a) & (audience == 0 ? ~b : b);
      if (left >= 0) first = piece, word = bits, rank = left;
      left -= __popc(bits);
    });
#pragma unroll
    for (int half = 16; half; half /= 2) bit += __popc(word << (32 - bit - half)) <= rank ? half : 0;
    return first + bit;
  }
};
