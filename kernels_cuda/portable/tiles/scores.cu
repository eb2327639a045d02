// fp32 scores of every query tile's mean against every key tile's.
//
// A block owns 128 queries by 128 keys of one head. Each warp keeps 32 queries in registers and streams the keys, which
// the four share through L1. There is no shared memory: a dot product may take its terms in any order, so 16 bytes of a
// row serve as a lane's fragments just as they lie. Writing the scores bounds its speed.
#include "indices.cuh"
#include "mma.cuh"
#include "rows.cuh"
#include "warps.cuh"

constexpr int kThreads = 128;
constexpr int kSide = 128;  // queries and keys of a block
constexpr int kWarpQueries = 32;
constexpr int kStep = 16;  // keys of one iteration

struct Params {
  Rows q, k;
  float* scores;  // contiguous [batch, heads, queries, pitch]
  // If `radii` is not null, a score gains its key's bias, and `reach` times its key's radius times its query's length.
  const float* biases;  // [batch, bias_batch]
  const float* radii;   // [batch, k's heads, radii_head]
  float reach;
  int bias_batch, radii_head;
  int heads, queries, keys;
  int sharing_heads;  // how many query heads in a row read the same head of k (GQA)
  int pitch;          // `keys` rounded up to kStep; the padding repeats the last key
  float scale;
};

// Loads this lane's share of a row: every fourth chunk of 16 bytes.
template <class T, int kChunks>
__device__ void load_row(uint4 (&chunks)[kChunks], const T* row) {
#pragma unroll
  for (int i = 0; i < kChunks; ++i) chunks[i] = __ldg(reinterpret_cast<const uint4*>(row) + 4 * i + lane_index() % 4);
}

// Returns the length of the row that a quad holds.
template <class T, int kChunks>
__device__ float length(const uint4 (&chunks)[kChunks]) {
  float squares = 0;
#pragma unroll
  for (const uint4& chunk : chunks) {
    float values[8];
    unpack8<T>(chunk, values);
#pragma unroll
    for (float x : values) squares = fmaf(x, x, squares);
  }
  return sqrtf(quad_sum(squares));
}

template <class T, int kDim>
__device__ void tile_scores(const Params& p) {
  static_assert(kDim % 32 == 0, "a quad loads 32 channels at a time");
  constexpr int kChunks = kDim / 32;
  const int quad = lane_index() / 4;
  int64_t sample = blockIdx.x;
  const int first_key = kSide * peel(sample, ceil_div(p.keys, kSide));
  const int first_query = kSide * peel(sample, ceil_div(p.queries, kSide)) + threadIdx.x / kLanes * kWarpQueries;
  const int head = peel(sample, p.heads);
  if (first_query >= p.queries) return;
  const int kv_head = head / p.sharing_heads;

  // A lane holds `query`, and every eighth query after it.
  const int query = first_query + quad;
  uint4 q[4][kChunks];
#pragma unroll
  for (int m = 0; m < 4; ++m) load_row(q[m], p.q.at<T>(sample, min(query + 8 * m, p.queries - 1), head));
  float* scores = p.scores + ((sample * p.heads + head) * p.queries + query) * p.pitch + lane_index() % 4 * 4;

  // With biases a NaN score becomes kNoKey, so that it ranks above an empty key tile, whose bias is -inf.
  const float least = p.radii ? kNoKey : not_a_number();
  float reaches[4] = {};
#pragma unroll
  for (int m = 0; m < 4 && p.radii; ++m) reaches[m] = p.reach * length<T>(q[m]);
  const float* biases = p.biases + sample * p.bias_batch + lane_index() % 4 * 4;
  const float* radii = p.radii + (sample * (p.heads / p.sharing_heads) + kv_head) * p.radii_head + lane_index() % 4 * 4;

  for (int key = first_key; key < min(first_key + kSide, p.keys); key += kStep) {
    // Load K. The two mma tiles take alternate pairs of keys, which leaves each lane with four consecutive scores.
    uint4 k[2][kChunks];
#pragma unroll
    for (int n = 0; n < 2; ++n)
      load_row(k[n], p.k.at<T>(sample, min(key + quad / 2 * 4 + 2 * n + quad % 2, p.keys - 1), kv_head));
    const float4 bias = p.radii ? __ldg(reinterpret_cast<const float4*>(biases + key)) : float4{};
    const float4 radius = p.radii ? __ldg(reinterpret_cast<const float4*>(radii + key)) : float4{};

    // S = Q K^T.
    float acc[2][2][4] = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
#pragma unroll
      for (int m = 0; m < 2; ++m)
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const uint4 upper = q[2 * m][i];
          const uint4 lower = q[2 * m + 1][i];
          mma<T>(acc[m][n], {upper.x, lower.x, upper.y, lower.y}, {k[n][i].x, k[n][i].y});
          mma<T>(acc[m][n], {upper.z, lower.z, upper.w, lower.w}, {k[n][i].z, k[n][i].w});
        }

    // Scale, add the biases, and store four scores of each query.
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const float* left = acc[m / 2][0] + m % 2 * 2;
      const float* right = acc[m / 2][1] + m % 2 * 2;
      const auto score = [&](float dot, float b, float r) { return fmaxf(p.scale * dot + reaches[m] * r, least) + b; };
      const float4 four = {score(left[0], bias.x, radius.x), score(left[1], bias.y, radius.y),
                           score(right[0], bias.z, radius.z), score(right[1], bias.w, radius.w)};
      if (query + 8 * m < p.queries) *reinterpret_cast<float4*>(scores + int64_t{8 * m} * p.pitch + key) = four;
    }
  }
}

#define KERNEL(T, dim)                                                                                \
  extern "C" __global__ __launch_bounds__(kThreads, 3) void tile_scores_##T##_##dim(const Params p) { \
    tile_scores<T, dim>(p);                                                                           \
  }
KERNEL(bf16, 64)
KERNEL(bf16, 128)
KERNEL(fp16, 64)
KERNEL(fp16, 128)
