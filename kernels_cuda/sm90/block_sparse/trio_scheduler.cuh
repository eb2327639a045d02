// The tile scheduler for three consumers: it turns the pieces that their groups select into a sequence of steps.
//
// It lists the selected pieces in shared memory, a window of the piece table at a time, each once and with its consumer
// mask: a bit for each consumer that selects it. A whole is a step. The wholes are listed in the order of the
// table, so that blocks sweep the keys together: see trio_sweep.cuh. Every four quarters are a step. They are listed by
// consumer mask, so that a consumer multiplies few that it did not select.
//
// All threads of the producer must call each method together.
#pragma once
#include "producer.cuh"
#include "trio_sweep.cuh"

class TrioScheduler {
 public:
  // `groups` are those of the work tile that exist.
  __device__ TrioScheduler(const Schedule& s, const WorkTile& work, int groups, int first_word, PieceList& list)
      : s_(s), list_(list), mask_(work.mask), position_(work.position(0)), first_word_(first_word),
        words_left_(words()) {
    const int consumer = min(lane_index() / 4, kTrio - 1);
    warp_tile_ = consumer < groups ? __ldg(s.tiles + 4 * work.group(s, consumer) + quad_lane()) : -1;
  }

  // Lists the selected pieces of the next window, and returns its number of steps. A window is up to 32 words of the
  // sweep, one to a lane, and holds either wholes or quarters.
  __device__ int open_window() {
    const int piece = first_piece() + 32 * lane_index();
    const uint32_t wholes = bits_below(s_.wholes - piece);
    const uint32_t of_kind = is_whole() ? wholes : bits_below(s_.piece_count - piece) & ~wholes;
    uint32_t selected[kTrio];
#pragma unroll
    for (int consumer = 0; consumer < kTrio; ++consumer)
      selected[consumer] = load_selected(consumer, piece / 32u, lane_index() < window_words() ? of_kind : 0);

    // Once every warp has done with the last list, write the new one: the wholes at once, or the quarters mask by mask.
    bar_sync<kWarpgroup>(kListFree);
    count_ = 0;
#pragma unroll 1
    for (uint32_t masks = kMasksInOrder; masks; masks = is_whole() ? 0 : masks >> 4) {
      const auto agrees = [&](int c) { return masks >> c & 1 ? selected[c] : ~selected[c]; };
      append(is_whole() ? selected[0] | selected[1] | selected[2] : agrees(0) & agrees(1) & agrees(2), selected);
    }
    bar_sync<kWarpgroup>(kListWritten);
    return steps();
  }

  // Moves on, and tells whether another window is left.
  __device__ bool close_window() {
    const int done = window_words();
    first_word_ = first_word_ + done < words() ? first_word_ + done : 0;
    return (words_left_ -= done) > 0;
  }

  // Returns this lane's quarter of a step. The steps that a warp asks for together must share `step / 32`.
  __device__ Quarter<TrioInfo> quarter_of(int step) const {
    // If the last step is short of quarters, it repeats its first one as a filler, which no warp selects. So no stale
    // row of shared memory is multiplied.
    const int first = first_entry(balanced(step));
    const bool is_filler = !is_whole() && first + quad_lane() >= count_;
    const uint32_t entry = list_[is_whole() || is_filler ? first : first + quad_lane()];
    const int index = first_piece() + entry / 8;

    uint64_t selected = selecting_warps(is_filler ? 0 : entry % 8, index) << quad_lane();
    if (index < s_.summary_groups) selected |= uint64_t(index + 1) << TrioInfo::kSummaryShift;
    return {{selected}, s_.pieces[index], is_whole()};
  }

 private:
  // The consumer masks in the order 1, 3, 2, 7, 6, 4, 5, in which neighbours share a consumer.
  static constexpr uint32_t kMasksInOrder = 0x5467231;
  // Hexadecimal digit m is the place of mask m in that order. The empty mask goes last.
  static constexpr uint32_t kPlacesOfMasks = 0x34651207;
  // These two named barriers enclose every write to the list, and no read.
  static constexpr int kListFree = kFirstSchedulerBarrier, kListWritten = kListFree + 1;

  const Schedule& s_;
  PieceList& list_;     // an entry is a piece's place in the window, and then the three bits of its consumer mask
  const int mask_;
  const int position_;  // the position of consumer 0's group in the launch
  int warp_tile_;       // lane i holds the tile of consumer warp i, which is that warp's row of the mask, or -1
  int first_word_;      // where the window starts in the sweep
  int words_left_;      // of the sweep, from there on
  int count_;           // the entries in the list

  __device__ int words() const { return Sweep::whole_words(s_) + Sweep::quarter_words(s_); }
  __device__ bool is_whole() const { return first_word_ < Sweep::whole_words(s_); }
  __device__ int steps() const { return is_whole() ? count_ : (count_ + 3u) / 4; }
  __device__ int first_entry(int step) const { return is_whole() ? step : 4 * step; }

  __device__ int window_words() const {
    return min(min(kLanes, words_left_), (is_whole() ? Sweep::whole_words(s_) : words()) - first_word_);
  }

  __device__ int first_piece() const {
    return 32 * (is_whole() ? first_word_ : first_word_ - Sweep::whole_words(s_) + s_.wholes / 32u);
  }

  // Returns those of `pieces`, in a word of the piece table, that a consumer's group selects.
  __device__ uint32_t load_selected(int consumer, int word, uint32_t pieces) const {
    if (__shfl_sync(kAllLanes, warp_tile_, 4 * consumer) < 0) return 0;
    if (!s_.selected || !pieces) return pieces;
    const int64_t row = int64_t(mask_) * s_.launch_groups + position_ + consumer;
    return pieces & __ldg(s_.selected + row * s_.selected_words + word);
  }

  // Appends these pieces of each lane's word to the list. Each warp writes the entries of one byte of the words.
  __device__ void append(uint32_t pieces, const uint32_t (&selected)[kTrio]) {
    const int end = warp_prefix_sum(__popc(pieces));
    const int first = 8 * (warp_index() % 4);
    int at = count_ + end - __popc(pieces >> first);
#pragma unroll
    for (int bit = first; bit < first + 8; ++bit) {
      const auto takes = [&](int consumer) { return (selected[consumer] >> bit & 1) << consumer; };
      if (pieces >> bit & 1) list_[at++] = 8 * (32 * lane_index() + bit) + takes(0) + takes(1) + takes(2);
    }
    count_ += __reduce_add_sync(kAllLanes, __popc(pieces));
  }

  // Permutes every 32 steps so that the consumers take turns: a run of one consumer's steps would fill the pipeline
  // and leave the others idle. Returns the listed step that runs as `step`.
  __device__ int balanced(int step) const {
    // Each lane takes one listed step, and finds its rank in a stable sort by consumer mask.
    const int first = step & -32;
    const uint32_t size = min(steps() - first, 32);
    const bool exists = lane_index() < size;
    const uint32_t consumer_mask = exists ? list_[first_entry(first + lane_index())] % 8 : 0;
    const uint32_t key = kPlacesOfMasks >> 4 * consumer_mask;
    const LaneComparison by_key = compare_lanes<3>(key, key);
    const uint32_t rank = __popc(by_key.less) + count_lower_lanes(by_key.equal);

    // Spread the ranks over 32 slots, and multiply by 3 modulo 32. Neighbouring slots then hold ranks that lie a third
    // of the sorted steps apart. Fewer than 32 steps leave gaps, which the count of used slots closes.
    const uint32_t slot = rank * 32 / size * 3 % 32;
    const uint32_t used = __reduce_or_sync(kAllLanes, uint32_t(exists) << slot);
    const uint32_t runs_as = exists ? __popc(used & (1u << slot) - 1) : lane_index();
    return first + __ffs(compare_lanes<5>(runs_as, step).equal) - 1;
  }

  // Returns a word whose bit 4 * w is set if consumer warp w selects this piece, which has this consumer mask.
  __device__ uint64_t selecting_warps(uint32_t consumer_mask, int piece) const {
    // If each group's warps share one tile, the consumer mask is the answer. Otherwise each warp's mask row is read.
    const int first_tile = __shfl_sync(kAllLanes, warp_tile_, lane_index() / 4 * 4);
    const bool is_mixed = __any_sync(kAllLanes, warp_tile_ >= 0 && warp_tile_ != first_tile) && s_.bits;
    const uint32_t tile = is_mixed ? __ldg(s_.piece_tiles + piece) : 0;
    const uint32_t* bits = s_.bits + int64_t(mask_) * s_.rows * s_.words + tile / 32u;
    uint64_t warps = 0;
#pragma unroll 4
    for (int warp = 4 * kTrio - 1; warp >= 0; --warp) {
      const int row = __shfl_sync(kAllLanes, warp_tile_, warp);
      uint32_t word = row >= 0 && consumer_mask >> warp / 4 & 1 ? ~0u : 0;
      if (word && is_mixed) word = __ldg(bits + int64_t(row) * s_.words);
      warps = warps << 4 | word >> tile % 32u & 1;
    }
    return warps;
  }
};
