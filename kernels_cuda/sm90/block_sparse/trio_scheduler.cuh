// The tile scheduler for three consumers: one warp that turns the pieces that their groups select into steps.
//
// It lists the selected pieces in shared memory, a window of the piece table at a time, each once and with its consumer
// mask: a bit for each consumer that selects it. A whole is a step. The wholes are listed in the order of the
// table, so that blocks sweep the keys together: see trio_sweep.cuh. Every four quarters are a step. They are listed by
// consumer mask, so that a consumer multiplies few that it did not select. `RoundRobin` then reorders the steps a
// little.
//
// All lanes of the warp must call each method together.
#pragma once
#include "trio_queue.cuh"
#include "trio_sweep.cuh"

// The entries of a window's steps. A whole has only one.
struct alignas(16) PieceList {
  uint32_t entries[kLanes * 32];
};

// Reorders steps so that the consumers take turns. A run of one consumer's steps would fill the pipeline and leave the
// others idle. In turns, each consumer also usually finds its next step within three stages.
//
// Each lane holds one waiting step. Of those whose consumers come next in the cycle 0, 1, 2, 0, …, the oldest runs.
// Only that choice is made step by step, since this warp has no more time for a step than the tensor cores take.
// In a paced launch only eight steps wait: 32 of them can span more keys than L2 holds.
template <class Pipeline>
class RoundRobin {
 public:
  __device__ RoundRobin(BatchWriter<Pipeline>& writer, bool is_paced)
      : writer_(writer), lanes_(is_paced ? kStepsAtOnce : kLanes) {}

  // Adds so many steps. `entries_of(step)` returns those of one.
  template <class EntriesOf>
  __device__ void add(int steps, EntriesOf entries_of) {
    for (int first = 0; first < steps;) {
      const bool is_free = age_ == kNoStep && lane_index() < lanes_;
      const uint32_t free = __ballot_sync(kAllLanes, is_free);
      const int step = first + count_lower_lanes(free);
      if (is_free && step < steps) {
        entries_ = entries_of(step);
        age_ = added_ + step;
      }
      first += __popc(free);
      if (first <= steps) run(kStepsAtOnce);
    }
    added_ += steps;
  }

  __device__ void run_all() {
    const int waiting = __popc(__ballot_sync(kAllLanes, age_ != kNoStep));
#pragma unroll 1
    for (int left = waiting; left > 0; left -= kStepsAtOnce) run(min(left, kStepsAtOnce));
  }

 private:
  static constexpr int kStepsAtOnce = 8;
  static_assert(Batch::kMaxSteps % kStepsAtOnce == 0);
  static constexpr uint32_t kNoStep = ~0u;
  // Hexadecimal digit m is the consumer with which mask m starts in the cycle, and the one that comes after it.
  static constexpr uint32_t kFirstOfMasks = 0x01220100, kAfterMasks = 0x00102210;

  BatchWriter<Pipeline>& writer_;
  const int lanes_;  // how many may hold a step
  uint4 entries_ = {};
  uint32_t age_ = kNoStep;  // the step's number in the work tile
  uint32_t added_ = 0;
  uint32_t turn_ = 0;  // the consumer that comes next

  __device__ void run(int steps) {
    // A step's key for each turn: how many consumers it would pass over, its age, and whose turn it would then be.
    const uint32_t mask = consumer_mask(entries_);
    uint32_t keys[kTrio];
#pragma unroll
    for (int turn = 0; turn < kTrio; ++turn) {
      const uint32_t first = mask == kAllConsumers ? turn : kFirstOfMasks >> 4 * mask & 3;
      const uint32_t after = mask == kAllConsumers ? turn : kAfterMasks >> 4 * mask & 3;
      keys[turn] = (first < turn ? first + kTrio - turn : first - turn) << 30 | age_ << 2 | after;
    }

    int place = -1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t key = place >= 0 ? kNoStep : turn_ == 0 ? keys[0] : turn_ == 1 ? keys[1] : keys[2];
      const uint32_t best = __reduce_min_sync(kAllLanes, key);
      if (key == best) place = step;
      turn_ = best & 3;
    }
    writer_.add_steps(steps, entries_, place);
    if (place >= 0) age_ = kNoStep;
  }
};

class TrioScheduler {
 public:
  __device__ TrioScheduler(const Schedule& s, const WorkTile& work, int warp_tile, int first_word, PieceList& list)
      : s_(s), list_(list.entries), first_row_(int64_t(work.mask) * s.launch_groups + work.position(0)),
        with_rows_(__ballot_sync(kAllLanes, warp_tile >= 0)), first_word_(first_word), words_left_(words()) {}

  // Returns, in lane i, the tile of consumer warp i, which is that warp's row of the mask, or -1.
  static __device__ int warp_tile(const Schedule& s, const WorkTile& work) {
    const int consumer = lane_index() / 4;
    const bool exists = consumer < kTrio && work.position(consumer) < s.launch_groups;
    return exists ? __ldg(s.tiles + 4 * work.group(s, consumer) + quad_lane()) : -1;
  }

  // Hands all of the work tile's steps to `order`.
  template <class Pipeline>
  __device__ void list_steps(RoundRobin<Pipeline>& order) {
    do {
      const int count = list_window();
      order.add(is_whole() ? count : (count + 3) / 4, [&](int step) -> uint4 {
        if (is_whole()) return {list_[step], list_[step], list_[step], list_[step]};
        return reinterpret_cast<const uint4*>(list_)[step];
      });
    } while (next_window());
  }

 private:
  // The consumer masks in the order 1, 3, 2, 7, 6, 4, 5, in which neighbours share a consumer.
  static constexpr uint32_t kMasksInOrder = 0x5467231;

  const Schedule& s_;
  uint32_t* const list_;
  const int64_t first_row_;   // consumer 0's row of Schedule::selected
  const uint32_t with_rows_;  // a bit for each consumer warp that has rows
  int first_word_;            // where the window starts in the sweep
  int words_left_;            // of the sweep, from there on

  __device__ int words() const { return Sweep::whole_words(s_) + Sweep::quarter_words(s_); }
  __device__ bool is_whole() const { return first_word_ < Sweep::whole_words(s_); }

  // A window is up to 32 words of the sweep, one to a lane, and holds either wholes or quarters.
  __device__ int window_words() const {
    return min(min(kLanes, words_left_), (is_whole() ? Sweep::whole_words(s_) : words()) - first_word_);
  }

  // Moves on, and tells whether another window is left.
  __device__ bool next_window() {
    const int done = window_words();
    first_word_ = first_word_ + done < words() ? first_word_ + done : 0;
    return (words_left_ -= done) > 0;
  }

  // Lists the window's selected pieces, and returns their number.
  __device__ int list_window() {
    const int word = lane_index() + (is_whole() ? first_word_ : first_word_ - Sweep::whole_words(s_) + s_.wholes / 32u);
    const uint32_t wholes = bits_below(s_.wholes - 32 * word);
    const uint32_t of_kind = is_whole() ? wholes : bits_below(s_.piece_count - 32 * word) & ~wholes;
    uint32_t selected[kTrio];
#pragma unroll
    for (int consumer = 0; consumer < kTrio; ++consumer)
      selected[consumer] = load_selected(consumer, word, lane_index() < window_words() ? of_kind : 0);

    // Once every lane has done with the last list, write the new one: the wholes at once, or the quarters mask by mask.
    __syncwarp();
    int count = 0;
#pragma unroll 1
    for (uint32_t masks = kMasksInOrder; masks; masks = is_whole() ? 0 : masks >> 4) {
      const auto agrees = [&](int c) { return masks >> c & 1 ? selected[c] : ~selected[c]; };
      const uint32_t any = selected[0] | selected[1] | selected[2];
      count = append(count, word, is_whole() ? any : agrees(0) & agrees(1) & agrees(2), selected);
    }
    __syncwarp();

    // If the last step is short of quarters, it repeats its first one as a filler, which no consumer selects. So no
    // stale row of shared memory is multiplied.
    if (!is_whole() && lane_index() < (-count & 3)) list_[count + lane_index()] = list_[count & ~3] & ~kAllConsumers;
    __syncwarp();
    return count;
  }

  // Returns those of `pieces`, in a word of the piece table, that a consumer's group selects.
  __device__ uint32_t load_selected(int consumer, int word, uint32_t pieces) const {
    if (!(with_rows_ >> 4 * consumer & 1)) return 0;
    if (!s_.selected || !pieces) return pieces;
    return pieces & __ldg(s_.selected + (first_row_ + consumer) * s_.selected_words + word);
  }

  // Appends these pieces of each lane's word to a list of `count` entries, and returns the new count.
  __device__ int append(int count, int word, uint32_t pieces, const uint32_t (&selected)[kTrio]) {
    const int end = count + warp_prefix_sum(__popc(pieces));
    for (int left = __reduce_max_sync(kAllLanes, __popc(pieces)); left > 0; --left) {
      const int bit = __ffs(pieces) - 1;
      const auto takes = [&](int consumer) { return (selected[consumer] >> bit & 1) << consumer; };
      if (pieces) list_[end - __popc(pieces)] = (32 * word + bit) << kMaskBits | takes(0) | takes(1) | takes(2);
      pieces &= pieces - 1;
    }
    return __shfl_sync(kAllLanes, end, kLanes - 1);
  }
};
