// Finding the k best of a row of scores, by bisecting for a threshold that exactly k of them reach.
//
// A `Row` is the part of a row that one warp holds. Its `Team` is the warps that hold the whole of it.
#pragma once
#include "indices.cuh"
#include "numbers.cuh"
#include "warps.cuh"

// Halving the range of values homes in fastest on usual scores; halving the count of floats in it always ends.
constexpr int kProbesByValue = 6;

// Numbers the floats that T can hold, in order, with both zeros as 0.
template <class T>
struct Ordinal {
  static constexpr int kSpareBits = sizeof(T) == 4 ? 0 : kIsBf16<T> ? 16 : 13;

  static __device__ int of(float x) {
    const int magnitude = (__float_as_uint(x) & 0x7fffffffu) >> kSpareBits;
    return x < 0 ? -magnitude : magnitude;
  }
  static __device__ float value(int ordinal) {
    const float magnitude = __int_as_float(abs(ordinal) << kSpareBits);
    return ordinal < 0 ? -magnitude : magnitude;
  }
};

// Sums and extremes over the lanes of a team. `rank` is this warp's place in it.
struct OneWarp {
  static constexpr bool kIsBlock = false;

  static __device__ int64_t row() { return warp_in_grid(); }
  static __device__ int rank() { return 0; }
  static __device__ int size() { return 1; }

  __device__ int sum(int x) { return __reduce_add_sync(kAllLanes, x); }
  __device__ int most(int x) { return __reduce_max_sync(kAllLanes, x); }
  __device__ int sum_of_lower_ranks(int) { return 0; }
};

struct WholeBlock {
  static constexpr bool kIsBlock = true;

  static __device__ int64_t row() { return blockIdx.x; }
  static __device__ int rank() { return warp_index(); }
  static __device__ int size() { return blockDim.x / kLanes; }

  __device__ int sum(int x) { return warp_.sum(exchange(warp_.sum(x), size(), 0)); }
  __device__ int most(int x) { return warp_.most(exchange(warp_.most(x), size(), x)); }
  __device__ int sum_of_lower_ranks(int x) { return warp_.sum(exchange(warp_.sum(x), rank(), 0)); }

 private:
  OneWarp warp_;
  int turn_ = 0;

  // Warp i's `x` in lane i, for the first `warps`. Two buffers take turns, so that one barrier is enough.
  __device__ int exchange(int x, int warps, int otherwise) {
    __shared__ int posted[2][kLanes];
    turn_ ^= 1;
    if (lane_index() == 0) posted[turn_][threadIdx.x / kLanes] = x;
    __syncthreads();
    return lane_index() < warps ? posted[turn_][lane_index()] : otherwise;
  }
};

// Words of 32 scores, one a lane. The row starts with `lead` places of padding, which is NaN and reaches no threshold.
template <class T, int kHeld, class Team>
struct Row {
  const T* scores;
  int start, end;  // the places of this lane's first score, and of the end of this warp's part
  int first_word, words;
  float held[kHeld];

  __device__ Row(const T* scores, int length, int lead) : scores(scores) {
    const int all = ceil_div(lead + length, kLanes), share = ceil_div(all, Team::size());
    first_word = Team::rank() * share, words = min(share, all - first_word);
    start = first_word * kLanes + lane_index() - lead, end = min((first_word + words) * kLanes - lead, length);
    load(0);
  }

  __device__ bool has(int word) const { return word * kLanes < end - start && (word > 0 || start >= 0); }

  __device__ void load(int first) {
    const T* mine = scores + (start + first * kLanes);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = has(first + i) ? float(mine[i * kLanes]) : not_a_number();
  }

  // Calls `use(first, i, score)` for each word `first + i`, in order, with `i` a constant.
  template <class Use>
  __device__ void each(Use use) {
    for (int first = 0; first < (Team::kIsBlock ? words : 1); first += kHeld) {
      if (Team::kIsBlock && words > kHeld) load(first);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) use(first, i, held[i]);
    }
  }
};

// The best are the scores that reach `sure`, and the first `ties` of those that equal `tied`, which may be NaN.
struct Cut {
  float sure, tied;
  int ties;
};

template <class T, int kHeld, class Team>
__device__ Cut find_cut(Row<T, kHeld, Team>& row, Team& team, int k) {
  using Order = Ordinal<T>;
  float least = infinity(), most = -infinity();
  row.each([&](int, int, float score) { least = fminf(least, score), most = fmaxf(most, score); });
  // The k-th best lies in [low, high]. The place below the least score stands for NaN.
  int low = -team.most(-Order::of(least)) - 1, high = team.most(Order::of(most));

  Cut cut = {not_a_number(), not_a_number(), k};
  for (int probe = 0; low < high && cut.ties > 0; ++probe) {
    int middle = high - int((unsigned(high) - unsigned(low)) / 2);
    if (probe < kProbesByValue)
      middle = min(max(Order::of(0.5f * Order::value(low) + 0.5f * Order::value(high)), low + 1), high);
    const float threshold = Order::value(middle);
    float counts[2] = {};  // as floats, because their adds have a pipe of their own; a lane counts below 2^24
    row.each([&](int, int i, float score) { counts[i % 2] += score >= threshold ? 1.0f : 0.0f; });
    const int count = team.sum(int(counts[0] + counts[1]));
    if (count > k) low = middle, cut.tied = threshold;
    else high = middle - 1, cut.sure = threshold, cut.ties = k - count;
  }
  return cut;
}

// Calls `put(first, i, is_best)` for each word, as `Row::each` does.
template <class T, int kHeld, class Team, class Put>
__device__ void select(Row<T, kHeld, Team>& row, int k, Put put) {
  Team team;
  Cut cut = find_cut(row, team, k);
  if (cut.ties == 0) return row.each([&](int first, int i, float score) { put(first, i, score >= cut.sure); });

  const auto is_tied = [&](int word, float score) {
    return isnan(cut.tied) ? isnan(score) && row.has(word) : score == cut.tied;
  };
  if (Team::kIsBlock) {
    int own = 0;
    row.each([&](int first, int i, float score) { own += is_tied(first + i, score); });
    cut.ties -= team.sum_of_lower_ranks(own);
  }
  row.each([&](int first, int i, float score) {
    const bool ties = is_tied(first + i, score);
    const uint32_t tied = __ballot_sync(kAllLanes, ties);
    put(first, i, score >= cut.sure || (ties && __popc(tied & ((1u << lane_index()) - 1)) < cut.ties));
    cut.ties -= __popc(tied);
  });
}
