// Orders each mask's groups so that the three of a work tile select much the same tiles, and so share their loads.
//
// A block owns 192 consecutive groups of one mask. The tensor cores count the tiles that each two have in common, into
// shared memory. One warp then matches them greedily: the first free group takes the one that overlaps it most, and
// then the one that overlaps both most. Ties keep the order of the tables. The latency of those choices bounds it.
#include "indices.cuh"
#include "mma.cuh"
#include "sm90/ptx.cuh"

constexpr int kGroups = 192;
constexpr int kThreads = kGroups / 16 * kLanes;
constexpr int kHeld = kGroups / kLanes;  // the candidates of a lane

struct Params {
  const uint32_t* bits;  // [masks, rows, words]
  const int4* tiles;     // [groups]: each quarter's tile, or -1
  int* order;            // [masks, groups]
  int rows, words, groups;
  int kept;  // so many leading groups keep their places, a multiple of 3; each later one has at most one tile
};

// Each row is padded by 16 bytes, so that eight of them lie in different banks.
struct Shared {
  alignas(16) uint32_t bits[kGroups][kLanes + 4];  // 32 words of each group's row of the mask
  uint16_t overlaps[kGroups][kGroups + 8];
};

// Each warp loads the rows of 16 groups, whose tiles its first lanes hold, and counts for them.
__device__ void count_overlaps(Shared& shared, const uint32_t* bits, int words, int tile) {
  const int lane = lane_index();
  const int own = 16 * warp_index();
  uint32_t counts[kGroups / 8][4] = {};
  for (int first = 0; first < words; first += kLanes) {
    // Once all warps have multiplied the last words, load the next.
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = __shfl_sync(kAllLanes, tile, i);
      const bool exists = row >= 0 && first + lane < words;
      shared.bits[own + i][lane] = exists ? __ldg(bits + int64_t(row) * words + first + lane) : 0;
    }
    __syncthreads();

    // The same fragment of 16 groups serves as one A operand, or as two B operands.
    for (int word = 0; word < min(kLanes, words - first); word += 8) {
      const auto load = [&](uint32_t (&fragment)[4], int group) {
        ldmatrix(fragment, shared_address(&shared.bits[group + lane % 16][word + lane / 16 * 4]));
      };
      uint32_t a[4], b[4];
      load(a, own);
#pragma unroll
      for (int n = 0; n < kGroups / 8; ++n) {
        if (n % 2 == 0) load(b, 8 * n);
        mma_and_popc(counts[n], a, {b[n % 2], b[n % 2 + 2]});
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kGroups / 8; ++n)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      shared.overlaps[own + lane / 4 + i / 2 * 8][8 * n + 2 * quad_lane() + i % 2] = min(counts[n][i], 0xffff);
}

// One warp writes the order of `count` groups, which are numbered from `first` on.
__device__ void match(const Shared& shared, int* order, int first, int count) {
  // A key is a candidate's overlap with the work tile so far, and in its low byte its place from the end. A group that
  // is taken or does not exist has the key 0.
  uint32_t places[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) places[i] = max(count - (kLanes * i + lane_index()), 0);

  for (int trio = 0; trio < count; trio += 3) {
    uint32_t overlaps[kHeld] = {};
#pragma unroll
    for (int position = trio; position < trio + 3; ++position) {
      uint32_t best = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) best = max(best, places[i] ? overlaps[i] << 8 | places[i] : 0);
      const uint32_t place = __reduce_max_sync(kAllLanes, best) & 0xff;
      if (place == 0) return;
      if (lane_index() == 0) order[first + position] = first + count - place;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (places[i] == place) places[i] = 0;
        overlaps[i] += shared.overlaps[count - place][kLanes * i + lane_index()];
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void sparse_match(const Params p) {
  Shared& shared = shared_memory<Shared>();
  int64_t mask = blockIdx.x;
  const int first = p.kept + kGroups * peel(mask, ceil_div(p.groups - p.kept, kGroups));
  const int count = min(p.groups - first, kGroups);
  int* order = p.order + mask * p.groups;
  if (first == p.kept)
    for (int group = threadIdx.x; group < p.kept; group += kThreads) order[group] = group;

  const int group = 16 * warp_index() + lane_index() % 16;
  const int tile = group < count ? __ldg(&p.tiles[first + group].x) : -1;
  count_overlaps(shared, p.bits + mask * p.rows * p.words, p.words, tile);
  __syncthreads();
  if (warp_index() == 0) match(shared, order, first, count);
}
