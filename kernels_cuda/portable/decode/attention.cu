// Attention of a few new tokens over a KV cache: the cache write, online softmax and split-KV, in one launch.
//
// A block owns up to 16 rows that share a KV head, and one split of their keys. Its warps take 16 keys at a time in
// turn, straight from global memory into registers, and load the next 16 as soon as they have used these. A warp covers
// at most 128 channels; for wider heads a team of warps shares the keys and adds up its scores.
// Shared memory holds only those scores and the warps' results. Memory bounds long calls, and latency short ones.
#include "append.cuh"
#include "operands.cuh"
#include "ordering.cuh"
#include "split_kv.cuh"

// A warp's online softmax. Half 0 is rows 0 to 7, and half 1 is rows 8 to 15. The accumulator is transposed, as
// [channels, rows], so that 8 rows or fewer need half of the matmuls.
template <class T, int kWidth>
struct OnlineSoftmax {
  // Probabilities are at most 1. In fp16 they are scaled up, or those far below the row's maximum would underflow.
  static constexpr float kProbScale = kIsBf16<T> ? 1 : 1 << 15;

  float row_max[2] = {kNoKey, kNoKey};
  float row_sum[2] = {};  // over this lane's keys only
  float acc[2][kWidth / 16][4] = {};

  template <class Values>
  __device__ void update(int half, const float (&scores)[4], const Values& values) {
    // Rescale only if some row's maximum grows. A lane has the scores of one row, but the acc of two others.
    float new_max = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    if (__any_sync(kAllLanes, new_max > row_max[half])) {
      new_max = fmaxf(quad_max(new_max), row_max[half]);
      const float rescale = exp2_approx(row_max[half] - new_max);
      row_max[half] = new_max;
      row_sum[half] *= rescale;
      const float acc_rescale[2] = {__shfl_sync(kAllLanes, rescale, 8 * quad_lane()),
                                    __shfl_sync(kAllLanes, rescale, 8 * quad_lane() + 4)};
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) acc[half][i / 4][i % 4] *= acc_rescale[i % 2];
    }

    // P = exp2(S - row_max), as the sum of two 16-bit terms. One alone would be the largest error of the whole call.
    uint32_t high[2], low[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float2 probs = {exp2_approx(scores[2 * i] - row_max[half]), exp2_approx(scores[2 * i + 1] - row_max[half])};
      row_sum[half] += probs.x + probs.y;
      if constexpr (kProbScale != 1) probs = {probs.x * kProbScale, probs.y * kProbScale};
      high[i] = pack<T>(probs.x, probs.y);
      low[i] = pack<T>(probs.x - unpack<T>(high[i]).x, probs.y - unpack<T>(high[i]).y);
    }

    // acc += V^T P^T.
#pragma unroll
    for (int tile = 0; tile < kWidth / 16; ++tile) {
      uint32_t a[4];
      values.fragment(a, tile);
      mma<T>(acc[half][tile], a, low);
      mma<T>(acc[half][tile], a, high);
    }
  }

  // Stores this half's share of the first `rows` rows, in the layout that `combine` reads.
  __device__ void store(int half, float* results, int rows) const {
    constexpr int kStride = kWidth + kRowStats;
    const int g = threadIdx.x % kLanes / 4;
    const float2 stats = {row_max[half], quad_sum(row_sum[half])};
    if (8 * half + g < rows && quad_lane() == 0)
      *reinterpret_cast<float2*>(results + (8 * half + g) * kStride + kWidth) = stats;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * half + 2 * quad_lane() + i;
#pragma unroll
      for (int tile = 0; tile < kWidth / 16; tile += 2) {
        const float(&a)[4] = acc[half][tile];
        const float(&b)[4] = acc[half][tile + 1];
        float* to = results + row * kStride + tile / 4 * 64 + 8 * g + tile % 4 * 2;
        const float4 channels = {a[i] / kProbScale, a[i + 2] / kProbScale, b[i] / kProbScale, b[i + 2] / kProbScale};
        if (row < rows) *reinterpret_cast<float4*>(to) = channels;
      }
    }
  }
};

// Leaves every warp of a team with the sum of their scores. Each team has its own barrier, so that one team loads
// while another waits. The caller alternates two buffers, so one barrier a step is enough.
__device__ inline void team_all_reduce(float (&scores)[2][4], float4 (&buffer)[2][kThreads], int team_bits) {
  const int team = threadIdx.x / kLanes >> team_bits;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float(&s)[4] = scores[half];
    buffer[half][threadIdx.x] = {s[0], s[1], s[2], s[3]};
    s[0] = s[1] = s[2] = s[3] = 0;
  }
  bar_sync(team + 1, kLanes << team_bits);
  for (int warp = team << team_bits; warp < (team + 1) << team_bits; ++warp) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 part = buffer[half][kLanes * warp + threadIdx.x % kLanes];
      scores[half][0] += part.x;
      scores[half][1] += part.y;
      scores[half][2] += part.z;
      scores[half][3] += part.w;
    }
  }
}

__device__ inline void apply_scale_and_softcap(float (&scores)[4], const Params& p, float scale) {
#pragma unroll
  for (float& score : scores) score *= scale;
  if (__builtin_expect(p.softcap > 0, false)) {
#pragma unroll
    for (float& score : scores) score = p.softcap * tanhf(__fdividef(score, p.softcap));
  }
}

// Applies the causal sliding window, and takes the scores to base 2. `position` is the row's own, counted from the
// step's first key. The product must be rounded before row_max is subtracted: fused, the two would leave a residual
// that overflows exp2 when a score is huge.
__device__ inline void apply_mask(float (&scores)[4], const Params& p, int position, uint32_t valid,
                                  uint32_t poisoned) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = 4 * quad_lane() + i;
    const bool is_in_window = uint32_t(position - key) < p.window;
    scores[i] = is_in_window && valid >> key & 1 ? scores[i] * kLog2e : -infinity();
    if (is_in_window && poisoned >> key & 1) scores[i] = not_a_number();
  }
}

// T is the type of the queries and the output, C that of the cache, and kWidth the channels of a warp. With
// kIsPadded, the head may end before a warp's channels do.
template <class T, class C, int kWidth, bool kIsPadded, bool kTransposed>
__device__ void decode(const Params& p) {
  static_assert(kIsBf16OrFp16<T>, "queries are bf16 or fp16");
  static_assert(std::is_same_v<C, T> || kIsFp8<C>, "the cache is fp8, or of the queries' type");
  static_assert(kWidth == 64 || kWidth == 128, "a warp covers 64 or 128 channels");
  extern __shared__ float4 shared[];
  const int warp = warp_index();
  const int first_channel = (warp & ((1 << p.team_bits) - 1)) * kWidth;
  const int width = kIsPadded ? 4 * p.quads.value - first_channel : kWidth;
  const int key_stride = kStep * kWarps >> p.team_bits;
  const int warp_floats = p.block_rows * (kWidth + kRowStats);
  float* results = reinterpret_cast<float*>(shared);
  auto* team_buffers = reinterpret_cast<float4(*)[2][kThreads]>(results + kWarps * warp_floats);
  WorkTile work(p);
  Queries<T, C, kWidth> queries(p, work, first_channel);
  griddepcontrol_launch_and_wait();

  // Find the split's keys. If the loop will read the new ones from the cache, append them first.
  work.find_keys(p, !kReadsNewTokens<C, kTransposed>);
  if (work.split >= work.splits) return;
  const bool appends = work.first_written < work.end;
  if (!kReadsNewTokens<C, kTransposed> && appends) {
    append<T, C, kTransposed>(p, work);
    __syncthreads();
  }

  // Prologue: load the first K, V and Q.
  const C* k = static_cast<const C*>(p.k) + first_channel;
  const C* v = static_cast<const C*>(p.v);
  int first_key = work.begin + kStep * (warp >> p.team_bits);
  KvOffsets<C, kTransposed> offsets(p, work, first_key);
  Keys<C, kWidth> keys;
  Values<C, kWidth, kTransposed> values;
  keys.load(k, width, offsets);
  values.load(v, first_channel, width, p.v_channel, offsets);
  queries.load(work, width);
  const float scale = p.k_scale ? p.scale * p.k_scale_type.real(p.k_scale, work.kv_head) : p.scale;
  queries.convert(work.rows);

  OnlineSoftmax<MmaType<C>, kWidth> softmax;
  // All teams take as many steps as the first, since racecheck reports a false race between warps that have passed
  // different numbers of barriers. Keys past the end are masked.
  const int end = work.end + (kWidth == 128 && p.team_bits ? first_key - work.begin : 0);
  for (int buffer = 0; first_key < end; first_key += key_stride) {
    // Look up the next step's pages. Under a branch, ptxas would wait for fp8 loads as soon as it issued them, so with
    // fp8 the last step goes on to load zeros.
    const uint32_t valid = offsets.valid;
    const uint32_t poisoned = offsets.poisoned;
    const bool has_next = kIsFp8<C> || first_key + key_stride < end;
    if (has_next) offsets = {p, work, first_key + key_stride};

    // S = Q K^T, which frees the registers for the next K.
    float scores[2][4];
    queries.gemm_qk(scores, keys);
    if (has_next) keys.load(k, width, offsets);

    // With fp8 or a padded head too few bytes are in flight, and prefetching the next V saves up to a tenth.
    if constexpr ((kIsFp8<C> || kIsPadded) && !kTransposed)
      if (has_next) values.prefetch(v + first_channel, width, offsets);

    // In a team, each warp has only its own channels' part of S.
    if (kWidth == 128 && p.team_bits) team_all_reduce(scores, team_buffers[buffer], p.team_bits);

    // Online softmax and acc += P V, which frees the registers for the next V.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half && work.rows <= 8) break;
      const int position = queries.positions[half] - first_key;
      apply_scale_and_softcap(scores[half], p, scale);
      apply_mask(scores[half], p, position, valid, poisoned);
      softmax.update(half, scores[half], values);
    }
    if (has_next) values.load(v, first_channel, width, p.v_channel, offsets);
    buffer ^= 1;
  }

  // Epilogue: append the keys that the loop read in place, and combine the warps and then the splits.
  softmax.store(0, results + warp * warp_floats, work.rows);
  if (work.rows > 8) softmax.store(1, results + warp * warp_floats, work.rows);
  __syncthreads();
  if (kReadsNewTokens<C, kTransposed> && appends) append<T, C, kTransposed>(p, work);
  combine<T, kWidth>(p, work, results);
}

#define KERNEL(T, C, name, ...)                                                                         \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void decode_##T##_##C##_##name(const Params p) { \
    decode<T, C, __VA_ARGS__>(p);                                                                       \
  }
#define LAYOUTS(T, C, name, width, padded)        \
  KERNEL(T, C, name##_rows, width, padded, false) \
  KERNEL(T, C, name##_columns, width, padded, true)
#define KERNELS(T, C)            \
  LAYOUTS(T, C, 64, 64, false)   \
  LAYOUTS(T, C, 128, 128, false) \
  LAYOUTS(T, C, any, 128, true)
KERNELS(bf16, bf16)
KERNELS(bf16, fp8)
KERNELS(fp16, fp16)
KERNELS(fp16, fp8)
