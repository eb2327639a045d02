// Transposes bit rows into bit columns, and counts the rows that select each column.
//
// A block owns four strips of 32 columns, one a warp, and uses no shared memory: a warp walks down its strip and
// transposes each square of 32 x 32 bits by shuffles. Masks are small, so the latency of that walk bounds its speed.
#include "indices.cuh"
#include "warps.cuh"

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 8;

struct Params {
  const uint32_t* bits;  // [masks, rows, words of columns]; bits past the last column mean nothing
  uint32_t* transposed;  // [masks, columns, words of rows]; bits past the last row are zero
  int* counts;           // [masks, columns]
  int masks, rows, columns;
};

// Bit c of lane r becomes bit r of lane c. Each round swaps the off-diagonal quarters of ever smaller squares.
__device__ uint32_t transpose_square(uint32_t word) {
#pragma unroll
  for (int side = kLanes / 2; side > 0; side /= 2) {
    const uint32_t low = ~0u / ((1u << side) + 1);  // the bits whose index lacks `side`
    const uint32_t other = __shfl_xor_sync(kAllLanes, word, side);
    word = lane_index() & side ? (word & ~low) | (other >> side & low) : (word & low) | (other << side & ~low);
  }
  return word;
}

extern "C" __global__ __launch_bounds__(kThreads) void mask_transpose(const Params p) {
  const int lane = lane_index();
  const int strips = ceil_div(p.columns, kLanes);
  const int squares = ceil_div(p.rows, kLanes);
  int64_t mask = warp_in_grid();
  const int strip = peel(mask, strips);
  const int column = strip * kLanes + lane;
  if (mask >= p.masks) return;
  const int64_t out_row = mask * p.columns + column;

  int count = 0;
  for (int first = 0; first < squares; first += kLoadsInFlight) {
    // Load this lane's row of each square.
    uint32_t words[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = (first + i) * kLanes + lane;
      words[i] = row < p.rows ? __ldg(p.bits + (mask * p.rows + row) * strips + strip) : 0;
    }

    // Transpose each square, and store this lane's column of it.
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t word = transpose_square(words[i]);
      count += __popc(word);
      if (column < p.columns && first + i < squares) p.transposed[out_row * squares + first + i] = word;
    }
  }
  if (column < p.columns) p.counts[out_row] = count;
}
