// Each mask's groups, longest first: a stable sort by how many tiles a group's rows select.
//
// A thread owns one group, and counts the groups that go before it. A block takes turns at 256 of them, whose lengths
// it holds in shared memory. The work is quadratic, as the mask is, and the latency of each turn's loads bounds it.
#include "indices.cuh"

constexpr int kThreads = 256;

struct Params {
  const int* counts;  // [masks, rows]: how many tiles each row selects
  const int4* tiles;  // [groups]: each quarter's tile, or -1
  int* order;         // [masks, groups]
  int rows, groups;
};

// The quarters of a tile are neighbours, and count once. A group past the last has a length of -1.
__device__ int length_of(const Params& p, const int* counts, int group) {
  if (group >= p.groups) return -1;
  const int4 tiles = __ldg(p.tiles + group);
  const auto count = [&](int tile, int before) { return tile >= 0 && tile != before ? __ldg(counts + tile) : 0; };
  return count(tiles.x, -1) + count(tiles.y, tiles.x) + count(tiles.z, tiles.y) + count(tiles.w, tiles.z);
}

extern "C" __global__ __launch_bounds__(kThreads) void group_order(const Params p) {
  __shared__ int lengths[kThreads];
  int64_t mask = blockIdx.x;
  const int group = peel(mask, ceil_div(p.groups, kThreads)) * kThreads + threadIdx.x;
  const int* counts = p.counts + mask * p.rows;
  const int length = length_of(p, counts, group);

  int rank = 0;
  for (int first = 0; first < p.groups; first += kThreads) {
    lengths[threadIdx.x] = length_of(p, counts, first + threadIdx.x);
    __syncthreads();
    // A group goes before this one if it is longer, or if it is as long and has a lower index.
#pragma unroll 32
    for (int i = 0; i < kThreads; ++i) rank += lengths[i] + (first + i < group) > length;
    __syncthreads();
  }
  if (group < p.groups) p.order[mask * p.groups + rank] = group;
}
