// The k best of each row of scores, as bools or as a bit row. Ties go to the lower index and NaN ranks last.
//
// A block owns four rows, one a warp, or one long row, whose warps add up their counts in shared memory. The scores
// stay in registers through a bisection (see topk_cut.cuh). Each probe costs a compare and an add for each score, and
// these bound its speed. A row too long for a block's registers is read again for each probe.
#include "topk_cut.cuh"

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

template <class T, int kHeld, class Team>
__device__ void topk_bools(const Params& p) {
  const int64_t index = Team::row();
  if (index >= p.rows) return;
  Row<T, kHeld, Team> row(static_cast<const T*>(p.scores) + index * p.pitch, p.length, 0);
  bool* out = static_cast<bool*>(p.out) + index * p.length + row.start;
  select(row, p.k, [&](int first, int i, bool is_best) {
    if (row.has(first + i)) (out + first * kLanes)[i * kLanes] = is_best;
  });
}

template <class T, int kHeld, class Team>
__device__ void topk_bits(const Params& p) {
  int64_t index = Team::row();
  if (index >= p.rows) return;
  Row<T, kHeld, Team> row(static_cast<const T*>(p.scores) + index * p.pitch, p.length, p.always % kLanes);
  const int lane = lane_index(), query = peel(index, p.queries), head = peel(index, p.heads);
  uint32_t* out = static_cast<uint32_t*>(p.out) + index * p.batch_stride + head * p.head_stride +
                  query * p.query_stride + p.always / kLanes + row.first_word;
  const uint32_t lead = row.first_word == 0 ? (1u << p.always % kLanes) - 1 : 0;
  uint32_t mine = 0;  // each lane keeps a word, so that 32 go out in one store
  select(row, p.k, [&](int first, int i, bool is_best) {
    const uint32_t bits = __ballot_sync(kAllLanes, is_best);
    if (lane == i % kLanes) mine = bits;
    if (i % kLanes < kLanes - 1 && i < kHeld - 1) return;
    const int word = first + i / kLanes * kLanes + lane;
    if (lane <= i % kLanes && word < row.words) out[word] = word == 0 ? mine | lead : mine;
  });
}

#define KERNEL(form, T, size, held, Team, threads)                                            \
  extern "C" __global__ __launch_bounds__(threads) void form##_##T##_##size(const Params p) { \
    form<T, held, Team>(p);                                                                   \
  }
// The sizes are `_HELD` and `_LONG_HELD` in masks.py, which launches a long row with only as many warps as it fills.
#define KERNELS(form, T)                \
  KERNEL(form, T, 8, 8, OneWarp, 128)   \
  KERNEL(form, T, 24, 24, OneWarp, 128) \
  KERNEL(form, T, 48, 48, OneWarp, 128) \
  KERNEL(form, T, 96, 96, OneWarp, 128) \
  KERNEL(form, T, long, 48, WholeBlock, 768)
KERNELS(topk_bools, bf16)
KERNELS(topk_bools, fp16)
KERNELS(topk_bools, fp32)
KERNELS(topk_bits, fp32)
