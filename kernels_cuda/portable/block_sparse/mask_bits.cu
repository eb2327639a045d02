// Packs a bool mask with any strides into bit rows. Bits past the last column are zero.
//
// A block owns four rows, one a warp, and uses no shared memory: a ballot turns 32 flags into a word. The latency of
// one-byte loads bounds its speed, so each lane keeps sixteen in flight.
#include "indices.cuh"
#include "warps.cuh"

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 16;

struct Params {
  const uint8_t* mask;  // [batch, heads, rows, columns]
  uint32_t* bits;       // contiguous [batch, heads, rows, words]
  int64_t batch_stride, head_stride, row_stride, column_stride;
  int batch, heads, rows, columns;
};

extern "C" __global__ __launch_bounds__(kThreads) void mask_bits(const Params p) {
  const int lane = lane_index();
  const int words = ceil_div(p.columns, kLanes);
  int64_t sample = warp_in_grid();
  const int row = peel(sample, p.rows);
  const int head = peel(sample, p.heads);
  if (sample >= p.batch) return;
  const uint8_t* flags = p.mask + sample * p.batch_stride + head * p.head_stride + row * p.row_stride;
  uint32_t* bits = p.bits + warp_in_grid() * words;

  for (int first = 0; first < words; first += kLoadsInFlight) {
    // Load one flag of each word.
    uint32_t flag[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int column = (first + i) * kLanes + lane;
      flag[i] = column < p.columns ? __ldg(flags + column * p.column_stride) : 0;
    }

    // Vote on each word. Lane i keeps word i, so that all go out in one store.
    uint32_t lane_word = 0;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t word = __ballot_sync(kAllLanes, flag[i]);
      if (lane == i) lane_word = word;
    }
    if (lane < kLoadsInFlight && first + lane < words) bits[first + lane] = lane_word;
  }
}
