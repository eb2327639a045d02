// Attention of a few new tokens over a KV cache, in one launch.
//
// A block owns up to 16 rows that share a KV head, and a run of their keys. Its warps take 16 keys at a time in turn,
// straight from global memory into registers, and ask for the next 16 as soon as they have used these. A warp covers
// at most 128 channels; for wider heads a team of warps shares the keys and adds up its scores.
// Shared memory holds only those scores and the warps' results. Memory bounds long calls, and latency short ones.
#include "cache.cuh"
#include "merge.cuh"
#include "ordering.cuh"
#include "queries.cuh"

// A warp's softmax over rows g and g + 8, and its sums. These are transposed, as [channels, rows], so that 8 rows
// or fewer need half of the matmuls.
template <class T, int kWidth>
struct Sums {
  // Weights are at most 1. In fp16 they go in larger, or those far below the row's maximum would be lost.
  static constexpr float kBoost = kIsBf16<T> ? 1 : 1 << 15;

  float top[2] = {kNoKey, kNoKey}, total[2] = {};
  float sums[2][kWidth / 16][4] = {};

  template <class Values>
  __device__ void add(int half, const float (&scores)[4], const Values& values) {
    float largest = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    if (__any_sync(kAllLanes, largest > top[half])) {
      largest = fmaxf(quad_max(largest), top[half]);
      const float shrink = exp2_approx(top[half] - largest);
      top[half] = largest, total[half] *= shrink;
      const float shrinks[2] = {__shfl_sync(kAllLanes, shrink, 8 * quad_lane()),
                                __shfl_sync(kAllLanes, shrink, 8 * quad_lane() + 4)};
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) sums[half][i / 4][i % 4] *= shrinks[i % 2];
    }
    // A weight goes in as the sum of two 16-bit terms. One alone would be the largest error of the whole call.
    uint32_t high[2], low[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float2 weights = {exp2_approx(scores[2 * i] - top[half]), exp2_approx(scores[2 * i + 1] - top[half])};
      total[half] += weights.x + weights.y;
      if constexpr (kBoost != 1) weights = {weights.x * kBoost, weights.y * kBoost};
      high[i] = pack<T>(weights.x, weights.y);
      low[i] = pack<T>(weights.x - unpack<T>(high[i]).x, weights.y - unpack<T>(high[i]).y);
    }
#pragma unroll
    for (int tile = 0; tile < kWidth / 16; ++tile) {
      uint32_t a[4];
      values.operand(a, tile);
      mma<T>(sums[half][tile], a, low), mma<T>(sums[half][tile], a, high);
    }
  }

  __device__ void store(int half, float* rows, int count) const {
    constexpr int kStride = kWidth + Partial::kExtra;
    const int g = threadIdx.x % 32 / 4;
    const float2 stats = {top[half], quad_sum(total[half])};
    if (8 * half + g < count && quad_lane() == 0)
      *reinterpret_cast<float2*>(rows + (8 * half + g) * kStride + kWidth) = stats;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * half + 2 * quad_lane() + i;
#pragma unroll
      for (int tile = 0; tile < kWidth / 16; tile += 2) {
        const float(&a)[4] = sums[half][tile], (&b)[4] = sums[half][tile + 1];
        float* to = rows + row * kStride + tile / 4 * 64 + 8 * g + tile % 4 * 2;
        const float4 four = {a[i] / kBoost, a[i + 2] / kBoost, b[i] / kBoost, b[i + 2] / kBoost};
        if (row < count) *reinterpret_cast<float4*>(to) = four;
      }
    }
  }
};

// Leaves every warp of a team with the sum of their scores. `buffer` alternates, so one barrier a step is enough.
__device__ inline void add_across_team(float (&scores)[2][4], float4 (&buffer)[2][kThreads], int team_bits) {
  const int team = threadIdx.x / 32 >> team_bits;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float(&s)[4] = scores[half];
    buffer[half][threadIdx.x] = {s[0], s[1], s[2], s[3]}, s[0] = s[1] = s[2] = s[3] = 0;
  }
  __syncthreads();
  for (int warp = team << team_bits; warp < (team + 1) << team_bits; ++warp) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 part = buffer[half][32 * warp + threadIdx.x % 32];
      scores[half][0] += part.x, scores[half][1] += part.y, scores[half][2] += part.z, scores[half][3] += part.w;
    }
  }
}

// To base 2, with -inf for the keys that a row does not see. `ahead` is how far its own position lies past the first.
__device__ inline void finish_scores(float (&scores)[4], const Params& p, float scale, int ahead, uint32_t present,
                                     uint32_t poisoned) {
#pragma unroll
  for (float& score : scores) score *= scale;
  if (__builtin_expect(p.softcap > 0, false)) {
#pragma unroll
    for (float& score : scores) score = p.softcap * tanhf(__fdividef(score, p.softcap));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = 4 * quad_lane() + i;
    const bool is_in_view = uint32_t(ahead - key) < p.window;
    scores[i] = is_in_view && present >> key & 1 ? scores[i] * kLog2e : -infinity();
    if (is_in_view && poisoned >> key & 1) scores[i] = not_a_number();
  }
}

template <class T, class C, int kWidth, bool kTransposed>
__device__ void decode(const Params& p) {
  extern __shared__ float4 shared[];
  const int warp = threadIdx.x / 32, first_channel = (warp & ((1 << p.team_bits) - 1)) * kWidth;
  const int stride = kStep * kWarps >> p.team_bits, warp_floats = p.block_rows * (kWidth + Partial::kExtra);
  float* results = reinterpret_cast<float*>(shared);
  auto* exchange = reinterpret_cast<float4(*)[2][kThreads]>(results + kWarps * warp_floats);
  Block block(p);
  follow_previous_kernel();

  block.find_keys(p);
  if (block.split >= block.splits) return;
  const C *k = static_cast<const C*>(p.k) + first_channel, *v = static_cast<const C*>(p.v);
  int first = block.from + kStep * (warp >> p.team_bits);
  Spots spots(p, block, first);
  Keys<C, kWidth> keys;
  Values<C, kWidth, kTransposed> values;
  keys.load(k, spots), values.load(v, first_channel, p.v_channel, spots);
  Queries<T, C, kWidth> queries(p, block, first_channel);  // last, since ptxas waits for them at once
  const float scale = p.k_scale ? p.scale * p.k_scale_type.real(p.k_scale, 0) : p.scale;
  queries.convert(block.rows);

  Sums<Operand<C>, kWidth> sums;
  // Teams meet at the block's barrier, so all take as many steps as the first. Keys past the end count as hidden.
  const int end = block.to + (kWidth == 128 && p.team_bits ? first - block.from : 0);
  for (int turn = 0; first < end; first += stride, turn ^= 1) {
    const uint32_t present = spots.present, poisoned = spots.poisoned;
    // Under a branch ptxas would wait for fp8 loads as soon as it made them, so after the last step these load zeros.
    const bool has_next = sizeof(C) == 1 || first + stride < end;
    if (has_next) spots = Spots(p, block, first + stride);
    float scores[2][4];
    queries.multiply(scores, keys);
    if (has_next) keys.load(k, spots);
    // With fp8 too few bytes are in flight, so the values set out early: 187 µs against 207 at batch 64 on an H100.
    if (sizeof(C) == 1 && !kTransposed && spots.present >> lane_index() & 1) prefetch_line(v + first_channel + spots.v);
    if (kWidth == 128 && p.team_bits) add_across_team(scores, exchange[turn], p.team_bits);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half && block.rows <= 8) break;
      finish_scores(scores[half], p, scale, block.length - p.tokens + queries.tokens[half] - first, present, poisoned);
      sums.add(half, scores[half], values);
    }
    if (has_next) values.load(v, first_channel, p.v_channel, spots);
  }
  sums.store(0, results + warp * warp_floats, block.rows);
  if (block.rows > 8) sums.store(1, results + warp * warp_floats, block.rows);
  __syncthreads();
  merge<T, kWidth>(p, block, results);
}

#define KERNEL(T, C, width, layout, transposed)                                                                  \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void decode_##T##_##C##_##width##_##layout(const Params p) { \
    decode<T, C, width, transposed>(p);                                                                          \
  }
#define KERNELS(T, C)            \
  KERNEL(T, C, 64, rows, false)  \
  KERNEL(T, C, 128, rows, false) \
  KERNEL(T, C, 64, columns, true) KERNEL(T, C, 128, columns, true)
KERNELS(bf16, bf16)
KERNELS(bf16, fp8)
KERNELS(fp16, fp16)
KERNELS(fp16, fp8)
