// The k best of each row of scores, as bools or as a bit row. Ties go to the lower index and NaN ranks last.
//
// A block owns four rows, one a warp, and uses no shared memory. A warp holds its row in registers and bisects for a
// threshold that exactly k scores reach. Each probe costs a compare and an add for each score, and these bound its
// speed. A row too long for the registers is read again for each probe.
#include "indices.cuh"
#include "numbers.cuh"
#include "warps.cuh"

constexpr int kThreads = 128;
// Halving the range of values homes in fastest on usual scores; halving the count of floats in it always ends.
constexpr int kProbesByValue = 6;

struct Params {
  const void* scores;  // [rows, pitch]
  void* out;           // contiguous bools [rows, length], or bit rows [batch, heads, queries, words] with strides
  int64_t rows;
  int length, pitch, k;
  // For bit rows alone:
  int always;  // leading bits that stay set; the scores' bits follow
  int heads, queries;
  int64_t batch_stride, head_stride, query_stride;
};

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

// A row in words of 32 scores, one a lane, after `lead` places of padding. Padding is NaN, which reaches no threshold.
template <class T, int kHeld>
struct Row {
  static constexpr bool kStreams = kHeld == 96;  // the largest size also takes every longer row

  const T* scores;
  int length, lead, words;
  float held[kHeld];

  __device__ Row(const T* scores, int length, int lead)
      : scores(scores), length(length), lead(lead), words(ceil_div(lead + length, kLanes)) {
    load(0);
  }

  __device__ bool has(int word) const {
    return word * kLanes < length + lead - lane_index() && (word > 0 || lane_index() >= lead);
  }

  __device__ void load(int first) {
    const T* mine = scores + (first * kLanes + lane_index() - lead);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = has(first + i) ? float(mine[i * kLanes]) : not_a_number();
  }

  // Calls `use(first, i, score)` for each word `first + i`, in order, with `i` a constant.
  template <class Use>
  __device__ void each(Use use) {
    for (int first = 0; first < (kStreams ? words : 1); first += kHeld) {
      if (kStreams && words > kHeld) load(first);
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

template <class T, int kHeld>
__device__ Cut find_cut(Row<T, kHeld>& row, int k) {
  using Order = Ordinal<T>;
  float least = infinity(), most = -infinity();
  row.each([&](int, int, float score) { least = fminf(least, score), most = fmaxf(most, score); });
  // The k-th best lies in [low, high]. The place below the least score stands for NaN.
  int low = __reduce_min_sync(kAllLanes, Order::of(least)) - 1, high = __reduce_max_sync(kAllLanes, Order::of(most));

  Cut cut = {not_a_number(), not_a_number(), k};
  for (int probe = 0; low < high && cut.ties > 0; ++probe) {
    int middle = high - int((unsigned(high) - unsigned(low)) / 2);
    if (probe < kProbesByValue)
      middle = min(max(Order::of(0.5f * Order::value(low) + 0.5f * Order::value(high)), low + 1), high);
    const float threshold = Order::value(middle);
    float counts[2] = {};  // as floats, because their adds have a pipe of their own; a lane counts below 2^24
    row.each([&](int, int i, float score) { counts[i % 2] += score >= threshold ? 1.0f : 0.0f; });
    const int count = __reduce_add_sync(kAllLanes, int(counts[0] + counts[1]));
    if (count > k) low = middle, cut.tied = threshold;
    else high = middle - 1, cut.sure = threshold, cut.ties = k - count;
  }
  return cut;
}

// Calls `put(first, i, is_best)` for each word, as `Row::each` does.
template <class T, int kHeld, class Put>
__device__ void select(Row<T, kHeld>& row, int k, Put put) {
  Cut cut = find_cut(row, k);
  if (cut.ties == 0) return row.each([&](int first, int i, float score) { put(first, i, score >= cut.sure); });
  row.each([&](int first, int i, float score) {
    const bool is_tied = isnan(cut.tied) ? isnan(score) && row.has(first + i) : score == cut.tied;
    const uint32_t tied = __ballot_sync(kAllLanes, is_tied);
    put(first, i, score >= cut.sure || (is_tied && __popc(tied & ((1u << lane_index()) - 1)) < cut.ties));
    cut.ties -= __popc(tied);
  });
}

template <class T, int kHeld>
__device__ void topk_bools(const Params& p) {
  const int64_t index = warp_in_grid();
  if (index >= p.rows) return;
  Row<T, kHeld> row(static_cast<const T*>(p.scores) + index * p.pitch, p.length, 0);
  bool* out = static_cast<bool*>(p.out) + index * p.length + lane_index();
  select(row, p.k, [&](int first, int i, bool is_best) {
    if (row.has(first + i)) (out + first * kLanes)[i * kLanes] = is_best;
  });
}

template <class T, int kHeld>
__device__ void topk_bits(const Params& p) {
  int64_t index = warp_in_grid();
  if (index >= p.rows) return;
  Row<T, kHeld> row(static_cast<const T*>(p.scores) + index * p.pitch, p.length, p.always % kLanes);
  const int lane = lane_index(), query = peel(index, p.queries), head = peel(index, p.heads);
  uint32_t* out = static_cast<uint32_t*>(p.out) + index * p.batch_stride + head * p.head_stride +
                  query * p.query_stride + p.always / kLanes;
  uint32_t mine = 0;  // each lane keeps a word, so that 32 go out in one store
  select(row, p.k, [&](int first, int i, bool is_best) {
    const uint32_t bits = __ballot_sync(kAllLanes, is_best);
    if (lane == i % kLanes) mine = bits;
    if (i % kLanes < kLanes - 1 && i < kHeld - 1) return;
    const int word = first + i / kLanes * kLanes + lane;
    if (lane <= i % kLanes && word < row.words) out[word] = word == 0 ? mine | ((1u << row.lead) - 1) : mine;
  });
}

#define KERNEL(form, T, held)                                                                  \
  extern "C" __global__ __launch_bounds__(kThreads) void form##_##T##_##held(const Params p) { \
    form<T, held>(p);                                                                          \
  }
// The sizes are `_HELD` in masks.py.
#define KERNELS(form, T) KERNEL(form, T, 8) KERNEL(form, T, 24) KERNEL(form, T, 48) KERNEL(form, T, 96)
KERNELS(topk_bools, bf16)
KERNELS(topk_bools, fp16)
KERNELS(topk_bools, fp32)
KERNELS(topk_bits, fp32)
