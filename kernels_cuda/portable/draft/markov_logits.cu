// out[b, v] = base[b, v] + embed[prev[b]] . weight[v], with the product summed in fp32 and `base` added last.
//
// A block owns up to 96 requests, whose embeddings are in shared memory, and every n-th tile of 16 rows of the weights.
// Each warp takes a tile at a time, straight from global memory into registers. DRAM bounds it, so a share of the
// weights is left in L2 for the next call, and the rest is marked to leave first.
#include "indices.cuh"
#include "loads.cuh"
#include "mma.cuh"
#include "ordering.cuh"
#include "scalars.cuh"
#include "warps.cuh"

constexpr int kWarps = 8;
constexpr int kThreads = kLanes * kWarps;
constexpr int kRank = 256;
constexpr int kChunks = kRank / 32;  // a lane's chunks of one row
constexpr int kRows = 16;            // the weight rows of a tile
constexpr int kRequests = 96;        // the requests of a block
constexpr int kGroupsInFlight = 4;   // a group is 8 requests, the width of one mma

struct Params {
  const float* base;
  const void* prev;
  const uint16_t *embed, *weight;
  float* out;

  int64_t base_batch, out_batch, embed_row, weight_row;  // strides, in elements
  Scalars prev_type;
  Divisor blocks;  // how many blocks share the same requests
  int batch, vocabulary, embed_count;
  uint32_t kept;  // the share of the weights to leave in L2, out of 2^32
};

// The embeddings of one group, as B operands.
using Embeddings = uint4[kChunks][kLanes];

// Copies the embeddings of `count` requests into shared memory. A token out of range gives NaN.
__device__ inline void gather(Embeddings* groups, const Params& p, int first, int count) {
  static_assert(kWarps == kChunks && kRequests <= kThreads, "a warp gathers one chunk, and a thread one token");
  __shared__ int tokens[kRequests];
  const int chunk = threadIdx.x / kLanes;
  const int request = first + min(int(threadIdx.x), count - 1);
  if (threadIdx.x < kRequests) tokens[threadIdx.x] = p.prev_type.integer(p.prev, request);
  __syncthreads();
  for (int done = 0; 8 * done < count; done += kGroupsInFlight) {
    uint4 values[kGroupsInFlight];
#pragma unroll
    for (int i = 0; i < kGroupsInFlight; ++i) {
      const int token = 8 * (done + i) < count ? tokens[8 * (done + i) + lane_index() / 4] : -1;
      values[i] = {~0u, ~0u, ~0u, ~0u};  // NaN
      if (uint32_t(token) < p.embed_count)
        values[i] = reinterpret_cast<const uint4*>(p.embed + token * p.embed_row)[4 * chunk + quad_lane()];
    }
#pragma unroll
    for (int i = 0; i < kGroupsInFlight; ++i) groups[done + i][chunk][lane_index()] = values[i];
  }
}

// A hash scatters the tiles that stay in L2, so that DRAM is busy throughout.
__device__ inline uint64_t l2_policy(const Params& p, int tile) { return createpolicy(tile * 0x9e3779b9u < p.kept); }

__device__ inline const uint16_t* weight_row(const Params& p, int token) {
  return p.weight + min(token, p.vocabulary - 1) * p.weight_row;
}

// Rows g and g + 8 of a tile, as A operands, with g = lane / 4. A matmul does not care in which order its inner
// axis runs, so loads can be wide.
template <class T>
struct WeightTile {
  Chunk chunks[2][kChunks];

  __device__ WeightTile(const Params& p, int token, uint64_t policy) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const uint16_t* from = weight_row(p, token + i % 2 * 8) + i / 2 * 32 + 8 * quad_lane();
      chunks[i % 2][i / 2].ld_global_no_allocate(from, policy);
    }
  }

  __device__ void gemm(float (&acc)[4], const Embeddings& group) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 b = group[i][lane_index()];
      const uint32_t* upper = chunks[0][i].at;
      const uint32_t* lower = chunks[1][i].at;
      mma<T>(acc, {upper[0], lower[0], upper[1], lower[1]}, {b.x, b.y});
      mma<T>(acc, {upper[2], lower[2], upper[3], lower[3]}, {b.z, b.w});
    }
  }
};

// Computes one tile's logits for kGroups groups. They start at request `first`, and `count` requests are left.
template <int kGroups, class T>
__device__ inline void add_groups(const Params& p, const WeightTile<T>& weights, const Embeddings* groups, int token,
                                  int first, int count) {
  const auto exists = [&](int group, int i) {
    return 8 * group + 2 * quad_lane() + i % 2 < count && token + i / 2 * 8 < p.vocabulary;
  };
  const float* base = p.base + (first + 2 * quad_lane()) * p.base_batch + token;
  float* out = p.out + (first + 2 * quad_lane()) * p.out_batch + token;

  // Issue every load of `base`.
  float bases[kGroups][4] = {};
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (exists(group, i)) bases[group][i] = base[(8 * group + i % 2) * p.base_batch + i / 2 * 8];
  pmevent_fence();

  // Multiply, add `base` and store.
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group && 8 * group >= count) break;
    float acc[4] = {};
    weights.gemm(acc, groups[group]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (exists(group, i)) out[(8 * group + i % 2) * p.out_batch + i / 2 * 8] = bases[group][i] + acc[i];
  }
}

template <class T, bool kOneGroup>
__device__ void markov_logits(const Params& p) {
  extern __shared__ float4 shared[];
  Embeddings* groups = reinterpret_cast<Embeddings*>(shared);
  int pass = blockIdx.x;
  int tile = p.blocks.peel(pass) + p.blocks.value * warp_index();
  const int first = pass * kRequests;
  const int count = min(p.batch - first, kRequests);
  const int tiles = ceil_div(p.vocabulary, kRows);
  griddepcontrol_launch_and_wait();

  gather(groups, p, first, count);
  __syncthreads();
#pragma unroll 1
  for (; tile < tiles; tile += p.blocks.value * kWarps) {
    // Load a tile of the weights, once.
    const int token = tile * kRows + lane_index() / 4;
    const WeightTile<T> weights(p, token, l2_policy(p, tile));

    // Apply it to every request of the block.
    if (kOneGroup) {
      add_groups<1>(p, weights, groups, token, 0, count);
    } else {
#pragma unroll 1
      for (int done = 0; done < count; done += 8 * kGroupsInFlight)
        add_groups<kGroupsInFlight>(p, weights, groups + done / 8, token, first + done, count - done);
    }
  }
}

#define KERNEL(T, requests, is_one_group)                                                                    \
  extern "C" __global__ __launch_bounds__(kThreads, 2) void markov_logits_##T##_##requests(const Params p) { \
    markov_logits<T, is_one_group>(p);                                                                       \
  }
KERNEL(bf16, few, true)
KERNEL(bf16, many, false)
KERNEL(fp16, few, true)
KERNEL(fp16, many, false)
