// Keeps a head's keys and values in L2 although they do not fit there, by having all blocks sweep them together.
//
// Work tiles start one after another, as blocks come free. So each starts its sweep of the piece table where the others
// should then be, and wraps around. The order of the sums must not depend on timing, so that place is predicted from
// the work tile's position: in a staggered launch, work tiles start at even intervals, gridDim.x of them to a sweep.
// Work tiles differ a little in length, so blocks drift apart. Where L2 holds only a small part of the sweep, the
// launch is also paced: the further ahead a block is, the longer it pauses before its loads.
#pragma once
#include "producer.cuh"
#include "trio_pipeline.cuh"

// The sweep runs over words of 32 pieces: those with wholes, and then those with quarters. One word may count twice.
class Sweep {
 public:
  // How a work tile joins the sweep.
  struct Start {
    int word;
    bool is_paced;
  };

  static __device__ int whole_words(const Schedule& s) { return (s.wholes + 31u) / 32; }
  static __device__ int quarter_words(const Schedule& s) {
    return s.wholes < s.piece_count ? (s.piece_count + 31u) / 32 - s.wholes / 32u : 0;
  }

  // Learns from a few rows of the first mask how long a sweep takes, and holds this block back by its share of that
  // time. A wrong guess costs only time. A whole warp calls it.
  template <int D>
  static __device__ Sweep staggered(const Schedule& s) {
    Sweep sweep = {};
    if (!s.is_staggered) return sweep;
    constexpr uint32_t kCyclesPerStep = 14 * D;  // of all three consumers, as measured on an H200
    const uint32_t start = clock();
    const int rows = min(kSampledRows, s.launch_groups - s.launch_groups / 2);
    uint32_t wholes = 0, quarters = 0;
#pragma unroll 1
    for (int row = s.launch_groups / 2; row < s.launch_groups / 2 + rows; ++row) {
#pragma unroll 2
      for (int word = lane_index(); word < s.selected_words; word += kLanes) {
        const uint32_t pieces = __ldg(s.selected + int64_t(row) * s.selected_words + word);
        wholes += __popc(pieces & bits_below(s.wholes - 32 * word));
        quarters += __popc(pieces & ~bits_below(s.wholes - 32 * word));
      }
    }
    wholes = __reduce_add_sync(kAllLanes, wholes);
    const uint32_t steps = wholes + __reduce_add_sync(kAllLanes, quarters) / 4;
    sweep.phases_in_wholes_ = (wholes + 1) * gridDim.x / (steps + 1);

    const uint32_t delay = steps / rows * kCyclesPerStep / gridDim.x * blockIdx.x;
    while (uint32_t(clock()) - start < delay) __nanosleep(500);
    return sweep;
  }

  // Returns how a work tile joins the sweep. A head usually opens with its mixed groups. A group of n tiles takes about
  // n times as long, so in the first wave such groups form a slower sweep, which is not paced. Lane i holds the tile of
  // consumer warp i, and only the first group's four lanes count.
  __device__ Start start_of(const Schedule& s, const WorkTile& work, int warp_tile) const {
    if (!s.is_staggered) return {0, false};
    const uint32_t in_head = work.first / uint32_t(kTrio);
    const uint32_t slowness = in_head < gridDim.x ? 1 + __popc(later_tiles(warp_tile) & 15) : 1;
    return {word_of(s, in_head % gridDim.x / slowness), s.is_paced && slowness == 1};
  }

  // The number of work tiles that have started tells where the blocks are: at the phase of the next.
  static __device__ void count_start(const Schedule& s) {
    if (s.is_paced) atomicInc(s.counter + 1, s.work_tiles - 1);
  }

  // Returns the nanoseconds for which to hold back each load near a piece, in the head whose work tiles start at
  // index `first_of_head`. That is -1 for a work tile that is not paced.
  __device__ uint32_t pause(const Schedule& s, int first_of_head, int piece) const {
    if (first_of_head < 0) return 0;
    const uint32_t started = *static_cast<volatile uint32_t*>(s.counter + 1);
    const uint32_t behind = (started + 2 * gridDim.x - first_of_head - phase_of(s, piece) - kLag) % gridDim.x;
    const uint32_t ahead = gridDim.x - behind;
    return started < gridDim.x || ahead > behind ? 0 : min(ahead * kPauseNs, kMaxPauseNs);
  }

 private:
  static constexpr int kSampledRows = 8;
  // A block runs freely only if it trails the sweep by kLag phases or more. Each phase less adds kPauseNs to its pause.
  static constexpr uint32_t kLag = 2, kPauseNs = 150, kMaxPauseNs = 1500;

  uint32_t phases_in_wholes_;  // of the gridDim.x equal parts of a sweep's time

  // Returns the word at which a phase begins.
  __device__ int word_of(const Schedule& s, uint32_t phase) const {
    if (phase < phases_in_wholes_) return phase * whole_words(s) / phases_in_wholes_;
    return whole_words(s) + (phase - phases_in_wholes_) * quarter_words(s) / (gridDim.x - phases_in_wholes_);
  }

  // Returns the phase in which the sweep comes to a piece.
  __device__ uint32_t phase_of(const Schedule& s, int piece) const {
    if (piece < s.wholes) return phases_in_wholes_ * __fdividef(piece, s.wholes);
    return phases_in_wholes_ + (gridDim.x - phases_in_wholes_) * __fdividef(piece - s.wholes, s.piece_count - s.wholes);
  }
};
