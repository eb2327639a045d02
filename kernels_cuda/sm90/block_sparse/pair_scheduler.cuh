// The tile scheduler for two consumers: it turns the pieces that their groups select into a sequence of steps.
//
// The selected pieces fall into three classes by their consumer mask: consumer 0's, consumer 1's, and those of both,
// which are loaded only once. Within a class, each whole is a step, and after the wholes every four quarters are one.
// The shared steps come first. The other two classes are interleaved evenly, so that neither consumer idles behind a
// long run of the other's steps.
//
// The sequence is never stored. A warp counts each class's pieces, a window of the piece table at a time, and from
// those counts any lane can work out any step by itself.
// All lanes of the warp must call each method together.
#pragma once
#include "indices.cuh"
#include "producer.cuh"

class PairScheduler {
 public:
  // Each lane counts a contiguous share of the window, which it reads in loads of four words: one bit for each piece.
  static constexpr int kPiecesPerLoad = 4 * 32;
  static constexpr int kMaxLoads = 4;
  // The end of a window stalls the pipeline and unbalances the consumers, so a window is wide: a video of 750,000
  // tokens needs only one.
  static constexpr int kWindow = kLanes * kMaxLoads * kPiecesPerLoad;
  static_assert(kWindow % 2 == 0, "see PairConsumer::wait_second_of_pair");

  // What one quarter of a step holds.
  struct Choice {
    int piece, consumer_mask;
    bool is_whole;   // the piece fills all four quarters
    bool is_filler;  // the piece only fills a gap, and is masked out
  };
  struct NextStep {
    int step, consumer_mask;
  };

  __device__ PairScheduler(const Schedule& s, const WorkTile& work)
      : s_(s),
        mask_(work.mask),
        position_(work.position(0)),
        warp_tile_(__ldg(s.tiles + 4 * work.group(s, lane_index() / 4 % 2) + quad_lane())) {}

  __device__ bool is_last_window() const { return first_piece_ + kWindow >= s_.piece_count; }

  // Counts the window that starts at `first_piece`, and returns its number of steps.
  __device__ int open_window(int first_piece) {
    first_piece_ = first_piece;
    wholes_ = warp_sum(count_own_pieces(s_.wholes));
    const Counts own = count_own_pieces(s_.piece_count);
    pieces_ = warp_sum(own);

    // An exclusive prefix sum over the lanes gives the rank of each lane's first piece in each class.
    lower_lanes_ = warp_prefix_sum(own) - own;
    return steps(0) + steps(1) + steps(kBoth);
  }

  // Returns what this quarter of this step holds.
  __device__ Choice choose(uint32_t step, int quarter) const {
    // Find the step's class, and renumber the step within it. Of the first n unshared steps, consumer 0 gets
    // n * steps(0) / all, rounded down, so a step is consumer 0's if it raises that number.
    int consumer_mask = kBoth;
    if (step >= steps(kBoth)) {
      const uint32_t n = step - steps(kBoth);
      const uint32_t share = steps(0);
      const uint32_t all = share + steps(1);
      const uint32_t dealt = n * share / all;
      consumer_mask = (n + 1) * share >= (dealt + 1) * all ? 0 : 1;
      step = consumer_mask == 0 ? dealt : n - dealt;
    }

    // Find the rank of the step's first piece within the class. If the class's last step is short of quarters, it
    // repeats its first one as a filler, so that no stale row of shared memory is multiplied.
    const uint32_t wholes = field(wholes_, consumer_mask);
    const uint32_t rank = step < wholes ? step : wholes + 4 * (step - wholes);
    const bool is_whole = step < wholes;
    const bool is_filler = !is_whole && rank + quarter >= field(pieces_, consumer_mask);
    const int piece = find_piece(consumer_mask, is_whole || is_filler ? rank : rank + quarter);
    return {piece, consumer_mask, is_whole, is_filler};
  }

  // Returns the first step from `step` on that this consumer takes, by inverting the interleaving of `choose`. If none
  // is left, it returns the step just past the window: the next header, which both consumers take.
  __device__ NextStep next_step(uint32_t step, int consumer) const {
    if (step < steps(kBoth)) return {int(step), kBoth};
    const uint32_t n = step - steps(kBoth);
    const uint32_t all = steps(0) + steps(1);
    const uint32_t own = steps(consumer);
    const uint32_t dealt = n * steps(0) / max(all, 1);
    const uint32_t done = consumer ? n - dealt : dealt;
    if (done == own) return {int(steps(kBoth) + all), kBoth};
    return {int(steps(kBoth) + (done * all + (consumer ? 0 : all - 1)) / own), consumer};
  }

  // Returns a word whose bit 4 * w is set if consumer warp w selects the chosen piece, which is part of `tile`.
  __device__ uint32_t selecting_warps(const Choice& choice, int tile) const {
    const uint32_t consumers = choice.is_filler ? 0 : choice.consumer_mask + 1;
    return ::selecting_warps<uint32_t, kPair>(s_, mask_, warp_tile_, consumers, tile);
  }

 private:
  using Counts = uint64_t;  // three counts of 16 bits, indexed by consumer mask
  static_assert(kWindow < 1 << 16);

  const Schedule& s_;
  const int mask_;
  const int position_;   // the position of consumer 0's group in the launch
  const int warp_tile_;  // lane i holds the tile of consumer warp i % 8, which is that warp's row of the mask
  int first_piece_;      // where the window starts
  Counts lower_lanes_;   // the selected pieces in the shares of all lower lanes
  Counts pieces_;        // the selected pieces in the window
  Counts wholes_;        // the wholes among them

  static __device__ uint32_t field(Counts counts, int consumer_mask) { return counts >> 16 * consumer_mask & 0xffff; }

  static __device__ Counts warp_sum(Counts own) {
    const Counts high = __reduce_add_sync(kAllLanes, uint32_t(own >> 32));
    return high << 32 | __reduce_add_sync(kAllLanes, uint32_t(own));
  }

  // A class has a step for each whole, and one for every four quarters, rounded up.
  __device__ uint32_t steps(int consumer_mask) const {
    return (field(pieces_, consumer_mask) + 3 * field(wholes_, consumer_mask) + 3) / 4;
  }

  // Returns a bit for each of the 128 pieces from `piece` on, set if this consumer's group selects it.
  __device__ uint4 load_selected(int consumer, int piece) const {
    if (!s_.selected) {
      const uint32_t all = __shfl_sync(kAllLanes, warp_tile_, 4 * consumer) < 0 ? 0 : ~0u;
      return {all, all, all, all};
    }
    const int64_t row = int64_t(mask_) * s_.launch_groups + position_ + consumer;
    return __ldg(reinterpret_cast<const uint4*>(s_.selected + row * s_.selected_words) +
                 uint32_t(min(piece, s_.piece_count - 1)) / kPiecesPerLoad);
  }

  // Calls `use(piece, a, b)` for each word of `lane`'s share of the window. a and b say which of the 32 pieces from
  // `piece` on consumer 0 and consumer 1 select. Bits past the last piece mean nothing.
  template <class Use>
  __device__ void for_each_word(int lane, Use use) const {
    const int share = min(ceil_div(s_.piece_count, kLanes * kPiecesPerLoad), kMaxLoads) * kPiecesPerLoad;
    const int start = first_piece_ + lane * share;
#pragma unroll 1
    for (int offset = 0; offset < share; offset += kPiecesPerLoad) {
      const int piece = start + offset;
      const uint4 a = load_selected(0, piece);
      const uint4 b = load_selected(1, piece);
      use(piece, a.x, b.x);
      use(piece + 32, a.y, b.y);
      use(piece + 64, a.z, b.z);
      use(piece + 96, a.w, b.w);
    }
  }

  // Counts each class's pieces in this lane's share of the window, leaving out those from index `end` on.
  __device__ Counts count_own_pieces(int end) const {
    uint32_t alone = 0;
    uint32_t both = 0;
    for_each_word(lane_index(), [&](int piece, uint32_t a, uint32_t b) {
      const uint32_t before_end = bits_below(end - piece);
      alone += __popc(a & ~b & before_end) | __popc(~a & b & before_end) << 16;
      both += __popc(a & b & before_end);
    });
    return Counts{both} << 32 | alone;
  }

  // Returns the index of the piece that has this rank within its class.
  __device__ int find_piece(int consumer_mask, uint32_t rank) const {
    // A binary search over the prefix sums finds the lane whose share holds the piece.
    const auto before = [&](int lane) { return field(__shfl_sync(kAllLanes, lower_lanes_, lane), consumer_mask); };
    int lane = 0;
#pragma unroll
    for (int half = 16; half; half /= 2) lane += before(lane + half) <= rank ? half : 0;

    // A walk over that share finds the word, and the piece's rank within it.
    int left = rank - before(lane);
    int first = 0;
    uint32_t word = 0;
    for_each_word(lane, [&](int piece, uint32_t a, uint32_t b) {
      const uint32_t bits = (consumer_mask == 1 ? ~a : a) & (consumer_mask == 0 ? ~b : b);
      if (left >= 0) {
        first = piece;
        word = bits;
        rank = left;
      }
      left -= __popc(bits);
    });

    // A binary search over that word finds the bit.
    int bit = 0;
#pragma unroll
    for (int half = 16; half; half /= 2) bit += __popc(word << (32 - bit - half)) <= rank ? half : 0;
    return first + bit;
  }
};
