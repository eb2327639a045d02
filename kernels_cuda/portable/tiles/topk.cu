// The k best of each row of scores, as bools or as a bit row. Ties go to the lower index and NaN ranks last.
//
// A block owns four rows, one a warp, or one long row, whose warps add up their counts in shared memory. The scores
// stay in registers through a search for a threshold that exactly k of them reach. Each probe costs a compare and an
// add for each score, and these bound its speed. A row too long for a block's registers is read again for each probe.
#include <type_traits>

#include "indices.cuh"
#include "numbers.cuh"
#include "warps.cuh"

struct Params {
  const void* scores;  // [rows, pitch]
  void* out;           // contiguous bools [rows, length], or bit rows [batch, heads, queries, words] with strides
  int64_t rows;
  int length, pitch, k;
  // Only bit rows use the rest.
  int always;  // leading bits that stay set; the scores' bits follow
  int heads, queries;
  int64_t batch_stride, head_stride, query_stride;
};

// Numbers the floats that T can hold, in order, with both zeros as 0.
template <class T>
struct Ordinal {
  static_assert(kIsBf16OrFp16<T> || std::is_same_v<T, fp32>, "scores are bf16, fp16 or fp32");
  static constexpr int kSpareBits = sizeof(T) == 4 ? 0 : kIsBf16<T> ? 16 : 13;  // the mantissa bits that T lacks

  static __device__ int of(float x) {
    const int magnitude = (__float_as_uint(x) & 0x7fffffffu) >> kSpareBits;
    return x < 0 ? -magnitude : magnitude;
  }
  static __device__ float value(int ordinal) {
    const float magnitude = __int_as_float(abs(ordinal) << kSpareBits);
    return ordinal < 0 ? -magnitude : magnitude;
  }
};

// A team is the warps that hold one row: `OneWarp` or `WholeBlock`. It reduces over all their lanes, and `rank` is this
// warp's place in it.
struct OneWarp {
  static constexpr bool kIsBlock = false;

  static __device__ int64_t row() { return warp_in_grid(); }
  static __device__ int rank() { return 0; }
  static __device__ int size() { return 1; }

  __device__ int sum(int x) { return __reduce_add_sync(kAllLanes, x); }
  __device__ int maximum(int x) { return __reduce_max_sync(kAllLanes, x); }
  __device__ int sum_of_lower_ranks(int) { return 0; }
};

struct WholeBlock {
  static constexpr bool kIsBlock = true;

  static __device__ int64_t row() { return blockIdx.x; }
  static __device__ int rank() { return warp_index(); }
  static __device__ int size() { return blockDim.x / kLanes; }

  __device__ int sum(int x) { return warp_.sum(exchange(warp_.sum(x), size(), 0)); }
  __device__ int maximum(int x) { return warp_.maximum(exchange(warp_.maximum(x), size(), x)); }
  __device__ int sum_of_lower_ranks(int x) { return warp_.sum(exchange(warp_.sum(x), rank(), 0)); }

 private:
  OneWarp warp_;
  int buffer_ = 0;

  // Returns warp i's `x` in lane i, for the first `warps` warps. It is double-buffered, so one barrier is enough.
  __device__ int exchange(int x, int warps, int otherwise) {
    __shared__ int posted[2][kLanes];
    buffer_ ^= 1;
    if (lane_index() == 0) posted[buffer_][threadIdx.x / kLanes] = x;
    __syncthreads();
    return lane_index() < warps ? posted[buffer_][lane_index()] : otherwise;
  }
};

// The part of a row that one warp holds, in words of 32 scores, one a lane. The row starts with `lead` places of
// padding, which is NaN and reaches no threshold.
template <class T, int kHeld, class Team>
struct Row {
  const T* scores;
  int start, end;  // the places of this lane's first score, and of the end of this warp's part
  int first_word, words;
  float held[kHeld];

  __device__ Row(const T* scores, int length, int lead) : scores(scores) {
    const int row_words = ceil_div(lead + length, kLanes);
    const int warp_words = ceil_div(row_words, Team::size());
    first_word = Team::rank() * warp_words;
    words = min(warp_words, row_words - first_word);
    start = first_word * kLanes + lane_index() - lead;
    end = min((first_word + words) * kLanes - lead, length);
    load(0);
  }

  __device__ bool has(int word) const { return word * kLanes < end - start && (word > 0 || start >= 0); }

  __device__ void load(int first) {
    const T* from = scores + (start + first * kLanes);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = has(first + i) ? float(from[i * kLanes]) : not_a_number();
  }

  // Calls `use(first, i, score)` for each word `first + i`, in order, with `i` a constant.
  template <class Use>
  __device__ void for_each(Use use) {
    for (int first = 0; first < (Team::kIsBlock ? words : 1); first += kHeld) {
      if (Team::kIsBlock && words > kHeld) load(first);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) use(first, i, held[i]);
    }
  }
};

// The k best are the scores that reach `threshold`, and the first `ties` of those that equal `tied`, which may be NaN.
struct Cut {
  float threshold, tied;
  int ties;
};

// Guesses the threshold that k scores reach, by false position with the Illinois rule. It interpolates the log-odds of
// reaching a threshold, which are nearly linear in it for bell-shaped scores. It needs about six probes, where
// a bisection needs eleven.
class Interpolation {
 public:
  static constexpr int kProbes = 10;  // scores that need more are not bell-shaped

  __device__ Interpolation(int k, int length)
      : length_(length), target_(log_odds(k)), low_miss_(log_odds(length) - target_),
        high_miss_(target_ - log_odds(0)) {}

  __device__ float between(float low, float high) const {
    const float share = __fdividef(low_miss_, low_miss_ + high_miss_);
    return (1 - share) * low + share * high;
  }

  // Takes the count at the end that has moved. An end that stays twice in a row has its miss halved, which moves the
  // next guess towards it.
  __device__ void update(bool is_low, int count) {
    const float miss = fabsf(log_odds(count) - target_);
    const float factor = is_low == was_low_ ? 0.5f : 1.0f;
    low_miss_ = is_low ? miss : factor * low_miss_;
    high_miss_ = is_low ? factor * high_miss_ : miss;
    was_low_ = is_low;
  }

 private:
  const int length_;
  const float target_;
  float low_miss_, high_miss_;  // how far the log-odds at each end of the range are from the target
  bool was_low_ = false;

  __device__ float log_odds(int count) const { return __log2f(__fdividef(count + 0.5f, length_ - count + 0.5f)); }
};

template <class T, int kHeld, class Team>
__device__ Cut find_cut(Row<T, kHeld, Team>& row, Team& team, int k, int length) {
  using Order = Ordinal<T>;
  float row_min = infinity();
  float row_max = -infinity();
  row.for_each([&](int, int, float score) {
    row_min = fminf(row_min, score);
    row_max = fmaxf(row_max, score);
  });
  // The k-th best lies in [low, high]. The place below the least score stands for NaN.
  int low = -team.maximum(-Order::of(row_min)) - 1;
  int high = team.maximum(Order::of(row_max));

  Cut cut = {not_a_number(), not_a_number(), k};
  Interpolation interpolation(k, length);
  for (int probe = 0; low < high && cut.ties > 0; ++probe) {
    // Choose a threshold in (low, high]. Halving the number of floats in that range always ends.
    int middle = high - int((unsigned(high) - unsigned(low)) / 2);
    const float guess = interpolation.between(Order::value(low), Order::value(high));
    if (probe < Interpolation::kProbes && isfinite(guess)) middle = min(max(Order::of(guess), low + 1), high);
    const float threshold = Order::value(middle);

    // Count the scores that reach it. Float adds have a pipe of their own, and a lane's count stays below 2^24.
    float counts[2] = {};
    row.for_each([&](int, int i, float score) { counts[i % 2] += score >= threshold ? 1.0f : 0.0f; });
    const int count = team.sum(int(counts[0] + counts[1]));

    // Keep the part that holds the k-th best.
    interpolation.update(count > k, count);
    if (count > k) {
      low = middle;
      cut.tied = threshold;
    } else {
      high = middle - 1;
      cut.threshold = threshold;
      cut.ties = k - count;
    }
  }
  return cut;
}

// Calls `put(first, i, is_best)` for each word, as `Row::for_each` does.
template <class T, int kHeld, class Team, class Put>
__device__ void select(Row<T, kHeld, Team>& row, const Params& p, Put put) {
  Team team;
  Cut cut = find_cut(row, team, p.k, p.length);
  if (cut.ties == 0) return row.for_each([&](int first, int i, float score) { put(first, i, score >= cut.threshold); });

  // Ties are taken in order, so a warp leaves to the warps before it as many as they hold.
  const auto is_tied = [&](int word, float score) {
    return isnan(cut.tied) ? isnan(score) && row.has(word) : score == cut.tied;
  };
  if (Team::kIsBlock) {
    int lane_ties = 0;
    row.for_each([&](int first, int i, float score) { lane_ties += is_tied(first + i, score); });
    cut.ties -= team.sum_of_lower_ranks(lane_ties);
  }
  row.for_each([&](int first, int i, float score) {
    const bool ties = is_tied(first + i, score);
    const uint32_t tied = __ballot_sync(kAllLanes, ties);
    put(first, i, score >= cut.threshold || (ties && count_lower_lanes(tied) < cut.ties));
    cut.ties -= __popc(tied);
  });
}

template <class T, int kHeld, class Team>
__device__ void topk_bools(const Params& p) {
  const int64_t index = Team::row();
  if (index >= p.rows) return;
  Row<T, kHeld, Team> row(static_cast<const T*>(p.scores) + index * p.pitch, p.length, 0);
  bool* out = static_cast<bool*>(p.out) + index * p.length + row.start;
  select(row, p, [&](int first, int i, bool is_best) {
    if (row.has(first + i)) (out + first * kLanes)[i * kLanes] = is_best;
  });
}

template <class T, int kHeld, class Team>
__device__ void topk_bits(const Params& p) {
  int64_t index = Team::row();
  if (index >= p.rows) return;
  Row<T, kHeld, Team> row(static_cast<const T*>(p.scores) + index * p.pitch, p.length, p.always % kLanes);
  const int lane = lane_index();
  const int query = peel(index, p.queries);
  const int head = peel(index, p.heads);
  uint32_t* out = static_cast<uint32_t*>(p.out) + index * p.batch_stride + head * p.head_stride +
                  query * p.query_stride + p.always / kLanes + row.first_word;
  const uint32_t lead = row.first_word == 0 ? (1u << p.always % kLanes) - 1 : 0;
  uint32_t lane_word = 0;  // each lane keeps a word, so that 32 go out in one store
  select(row, p, [&](int first, int i, bool is_best) {
    const uint32_t bits = __ballot_sync(kAllLanes, is_best);
    if (lane == i % kLanes) lane_word = bits;
    if (i % kLanes < kLanes - 1 && i < kHeld - 1) return;
    const int word = first + i / kLanes * kLanes + lane;
    if (lane <= i % kLanes && word < row.words) out[word] = word == 0 ? lane_word | lead : lane_word;
  });
}

#define KERNEL(form, T, size, held, Team, threads)                                            \
  extern "C" __global__ __launch_bounds__(threads) void form##_##T##_##size(const Params p) { \
    form<T, held, Team>(p);                                                                   \
  }
// `held` is how many scores a lane keeps in registers. The host picks a size by the row's length, and launches a long
// row with only as many warps as it fills.
#define KERNELS(form, T)                \
  KERNEL(form, T, 8, 8, OneWarp, 128)   \
  KERNEL(form, T, 24, 24, OneWarp, 128) \
  KERNEL(form, T, 48, 48, OneWarp, 128) \
  KERNEL(form, T, 96, 96, OneWarp, 128) \
  KERNEL(form, T, long, 64, WholeBlock, 512)
KERNELS(topk_bools, bf16)
KERNELS(topk_bools, fp16)
KERNELS(topk_bools, fp32)
KERNELS(topk_bits, fp32)
