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

constexpr int kWarps = 8, kThreads = kLanes * kWarps;
constexpr int kRank = 256, kChunks = kRank / 32;  // a lane's chunks of one row
constexpr int kRows = 16, kRequests = 96;
constexpr int kTogether = 4;  // groups of 8 requests whose loads are under way at once

// Mirrors `Markov` in ops/draft/backend.py and `MarkovLayout` in ops/draft/cubin.py.
struct Params {
  const float* base;
  const void* prev;
  const uint16_t *embed, *weight;
  float* out;

  int64_t base_batch, out_batch, embed_row, weight_row;
  Scalars prev_type;
  Divisor blocks;  // that share the same requests
  int batch, vocabulary, embed_count;
  uint32_t kept;  // the share of the weights to leave in L2, out of 2^32
};

// Right operands of 8 requests.
using Embeddings = uint4[kChunks][kLanes];

__device__ inline void gather(Embeddings* groups, const Params& p, int first, int count) {
  static_assert(kWarps == kChunks && kRequests <= kThreads);
  __shared__ int tokens[kRequests];
  const int chunk = threadIdx.x / kLanes;
  const int request = first + min(int(threadIdx.x), count - 1);
  if (threadIdx.x < kRequests) tokens[threadIdx.x] = p.prev_type.integer(p.prev, request);
  __syncthreads();
  for (int done = 0; 8 * done < count; done += kTogether) {
    uint4 values[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int token = 8 * (done + i) < count ? tokens[8 * (done + i) + lane_index() / 4] : -1;
      values[i] = {~0u, ~0u, ~0u, ~0u};  // NaN
      if (uint32_t(token) < p.embed_count)
        values[i] = reinterpret_cast<const uint4*>(p.embed + token * p.embed_row)[4 * chunk + quad_lane()];
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) groups[done + i][chunk][lane_index()] = values[i];
  }
}

// Kept tiles are scattered, so that DRAM is busy throughout.
__device__ inline uint64_t policy_of(const Params& p, int tile) { return cache_policy(tile * 0x9e3779b9u < p.kept); }

__device__ inline const uint16_t* weight_row(const Params& p, int token) {
  return p.weight + min(token, p.vocabulary - 1) * p.weight_row;
}

// Rows g and g + 8 of a tile. A matmul does not care in which order its inner axis runs, so loads can be wide.
template <class T>
struct WeightTile {
  Chunk chunks[2][kChunks];

  __device__ WeightTile(const Params& p, int token, uint64_t policy) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i)
      chunks[i % 2][i / 2].load(weight_row(p, token + i % 2 * 8) + i / 2 * 32 + 8 * quad_lane(), policy);
  }

  __device__ void multiply(float (&sums)[4], const Embeddings& group) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 b = group[i][lane_index()];
      const uint32_t *upper = chunks[0][i].at, *lower = chunks[1][i].at;
      mma<T>(sums, {upper[0], lower[0], upper[1], lower[1]}, {b.x, b.y});
      mma<T>(sums, {upper[2], lower[2], upper[3], lower[3]}, {b.z, b.w});
    }
  }
};

// Adds the products of kGroups groups, from request `first` on, of which `count` exist.
template <int kGroups, class T>
__device__ inline void add_groups(const Params& p, const WeightTile<T>& weights, const Embeddings* groups, int token,
                                  int first, int count) {
  const auto exists = [&](int group, int i) {
    return 8 * group + 2 * quad_lane() + i % 2 < count && token + i / 2 * 8 < p.vocabulary;
  };
  const float* base = p.base + (first + 2 * quad_lane()) * p.base_batch + token;
  float* out = p.out + (first + 2 * quad_lane()) * p.out_batch + token;
  float bases[kGroups][4] = {};
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (exists(group, i)) bases[group][i] = base[(8 * group + i % 2) * p.base_batch + i / 2 * 8];
  keep_order();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group && 8 * group >= count) break;
    float sums[4] = {};
    weights.multiply(sums, groups[group]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (exists(group, i)) out[(8 * group + i % 2) * p.out_batch + i / 2 * 8] = bases[group][i] + sums[i];
  }
}

template <class T, bool kOneGroup>
__device__ void add_products(const Params& p) {
  extern __shared__ float4 shared[];
  Embeddings* groups = reinterpret_cast<Embeddings*>(shared);
  int pass = blockIdx.x;
  int tile = p.blocks.peel(pass) + p.blocks.value * warp_index();
  const int first = pass * kRequests, count = min(p.batch - first, kRequests), tiles = ceil_div(p.vocabulary, kRows);
  follow_previous_kernel();

  gather(groups, p, first, count);
  __syncthreads();
#pragma unroll 1
  for (; tile < tiles; tile += p.blocks.value * kWarps) {
    const int token = tile * kRows + lane_index() / 4;
    const WeightTile<T> weights(p, token, policy_of(p, tile));
    if (kOneGroup) {
      add_groups<1>(p, weights, groups, token, 0, count);
    } else {
#pragma unroll 1
      for (int done = 0; done < count; done += 8 * kTogether)
        add_groups<kTogether>(p, weights, groups + done / 8, token, first + done, count - done);
    }
  }
}

#define KERNEL(T, requests, is_one_group)                                                                   \
  extern "C" __global__ __launch_bounds__(kThreads, 2) void markov_logits_##T##_##requests(const Params p) { \
    add_products<T, is_one_group>(p);                                                                       \
  }
KERNEL(bf16, few, true)
KERNEL(bf16, many, false)
KERNEL(fp16, few, true)
KERNEL(fp16, many, false)
