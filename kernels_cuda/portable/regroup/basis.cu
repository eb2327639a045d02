// Finds the directions along which a head's queries and keys are regrouped.
//
// Two keys are alike if the head's queries give them like scores, and the same goes for two queries. So a key's
// features are its scores against the leading singular vectors of a sample of q · kᵀ, which subspace iteration finds.
// That errs a sixth less than the keys' own principal components.
//
// A thread block owns one KV head, with the query heads that share it. Each round puts one side's sample into shared
// memory, scores it along the directions that the other side gave, and gives new directions back. Latency bounds it.
#include "mma.cuh"
#include "ordering.cuh"
#include "side.cuh"

constexpr int kSamples = 256;
constexpr int kThreads = kFeatures * kLanes;  // a warp for each feature, for each 16 samples and for each 8 channels
constexpr int kRounds = 4;                    // keys, queries, keys, queries; the last two write their side's basis
constexpr int kOwn = kSamples / kLanes;       // a lane's share of a feature's scores
// A feature's byte covers this many mean deviations of the widest feature, on either side of the mean.
constexpr float kReach = 5;

struct Params {
  Side queries, keys;
  void* bases;  // Basis [batch, kv_heads, 2]: the queries', then the keys'
};

// The rows are padded against bank conflicts.
template <int D>
struct Shared {
  uint32_t sample[kSamples][D / 2 + 4];  // pairs of channels
  uint32_t directions[kFeatures][D / 2 + 4];
  float scores[kFeatures][kSamples + 8];
  float deviations[kFeatures];
  bool is_visible[kSamples];
};

__device__ uint32_t hash(uint32_t x) {
  x = (x + 1) * 0x9e3779b1u;
  return (x ^ x >> 15) * 0x85ebca6bu;
}

// Zeroes the numbers of a pair that are not finite, or one query's NaN would spoil the basis of the heads beside it.
template <class T>
__device__ uint32_t finite_or_zero(uint32_t pair) {
  return pair & __vcmpltu2(pair & 0x7fff7fff, pack<T>(infinity(), infinity()));
}

// Loads one token from each of kSamples equal stretches, with the query heads taking turns. Hidden keys are zeros.
template <class T, int D>
__device__ void load_sample(Shared<D>& shared, const Side& side, int batch, int kv_head, int kv_heads) {
  constexpr int kRowsAtOnce = kThreads / (D / 8);
  const int chunk = threadIdx.x % (D / 8);
  const int sharing_heads = side.heads / kv_heads;
  const int64_t tokens = side.ordinary_tokens();
  uint4 chunks[kSamples / kRowsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kSamples / kRowsAtOnce; ++i) {
    const int row = threadIdx.x / (D / 8) + i * kRowsAtOnce;
    const int token = side.prefix + (row * tokens + __umulhi(hash(row), tokens)) / kSamples;
    const int head = kv_head * sharing_heads + row % sharing_heads;
    const bool is_visible = side.is_visible(batch, token);
    if (is_visible) chunks[i] = __ldg(reinterpret_cast<const uint4*>(side.x.at<uint16_t>(batch, token, head)) + chunk);
    if (chunk == 0) shared.is_visible[row] = is_visible;
  }
#pragma unroll
  for (int i = 0; i < kSamples / kRowsAtOnce; ++i) {
    const uint4 x = chunks[i];
    reinterpret_cast<uint4*>(shared.sample[threadIdx.x / (D / 8) + i * kRowsAtOnce])[chunk] = {
        finite_or_zero<T>(x.x), finite_or_zero<T>(x.y), finite_or_zero<T>(x.z), finite_or_zero<T>(x.w)};
  }
}

// Computes scores = directions · sampleᵀ. Each warp takes 16 rows of the sample.
template <class T, int D>
__device__ void score_sample(Shared<D>& shared) {
  const int row = lane_index() / 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = 16 * warp_index() + 8 * half;
    float acc[4] = {};
#pragma unroll
    for (int pair = quad_lane(); pair < D / 2; pair += 8) {
      const uint32_t* upper = shared.directions[row] + pair;
      const uint32_t* lower = shared.directions[row + 8] + pair;
      const uint32_t* x = shared.sample[first + row] + pair;
      mma<T>(acc, {upper[0], lower[0], upper[4], lower[4]}, {x[0], x[4]});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) shared.scores[row + i / 2 * 8][first + 2 * quad_lane() + i % 2] = acc[i];
  }
}

// Computes directions = scores · sample / 16. A row of scores has length 1, so no direction overflows T.
template <class T, int D>
__device__ void find_directions(Shared<D>& shared) {
  const int row = lane_index() / 4;
  const int pair = 4 * warp_index() + quad_lane();
  if (4 * warp_index() >= D / 2) return;
  float acc[4] = {};
#pragma unroll 4
  for (int first = 0; first < kSamples; first += 16) {
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* two = shared.scores[row + i % 2 * 8] + first + i / 2 * 8 + 2 * quad_lane();
      a[i] = pack<T>(two[0], two[1]);
    }
    const uint32_t b[2] = {movmatrix_trans(shared.sample[first + row][pair]),
                           movmatrix_trans(shared.sample[first + 8 + row][pair])};
    mma<T>(acc, a, b);
  }
  shared.directions[row][pair] = pack<T>(acc[0] / 16, acc[1] / 16);
  shared.directions[row + 8][pair] = pack<T>(acc[2] / 16, acc[3] / 16);
}

// Runs Gram-Schmidt. Each warp holds one feature's scores, and stores them, normalised, when its turn comes.
template <int D>
__device__ void orthonormalize(Shared<D>& shared, float (&own)[kOwn]) {
  const auto dot = [&](const float (&other)[kOwn]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sum += own[i] * other[i];
    return warp_sum(sum);
  };
  const int warp = warp_index();
  // A feature becomes zeros if only rounding errors are left of it, once the earlier ones have been subtracted.
  const float least = dot(own) * 1e-10f;
  for (int feature = 0; feature < kFeatures; ++feature) {
    float* done = shared.scores[feature] + lane_index();
    if (warp == feature) {
      const float square = dot(own);
      const float factor = square > least ? rsqrtf(square) : 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) done[i * kLanes] = own[i] * factor;
    }
    __syncthreads();
    if (warp <= feature) continue;
    float other[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) other[i] = done[i * kLanes];
    const float overlap = dot(other);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own[i] -= overlap * other[i];
  }
}

// Writes the warp's direction, scaled so that all features share one range.
template <class T, int D>
__device__ void write_basis(Basis<D>& basis, const Shared<D>& shared, float mean) {
  const int feature = warp_index();
  float widest = 0;
  for (float deviation : shared.deviations) widest = fmaxf(widest, deviation);
  const float factor = widest > 0 ? __fdividef(127 / kReach, widest) : 0;
#pragma unroll
  for (int pair = lane_index(); pair < D / 2; pair += kLanes) {
    const float2 two = unpack<T>(shared.directions[feature][pair]);
    reinterpret_cast<uint32_t*>(basis.directions[feature])[pair] = pack<T>(two.x * factor, two.y * factor);
  }
  if (lane_index() == 0) basis.offsets[feature] = 128 - mean * factor;
}

template <class T, int D>
__device__ void find_basis(const Params& p) {
  extern __shared__ __align__(16) char bytes[];
  Shared<D>& shared = *reinterpret_cast<Shared<D>*>(bytes);
  const int feature = warp_index();
  griddepcontrol_launch_and_wait();

#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    // Load one side's sample, and score it along the other side's directions.
    const bool is_keys = round % 2 == 0;
    const int kv_heads = p.keys.heads;
    load_sample<T>(shared, is_keys ? p.keys : p.queries, blockIdx.x / kv_heads, blockIdx.x % kv_heads, kv_heads);
    __syncthreads();
    if (round > 0) score_sample<T>(shared);
    __syncthreads();

    // Take the scores' mean and mean deviation. The first round has no directions, and starts from random scores.
    float own[kOwn], is_visible[kOwn];
    float sum = 0;
    float count = 0;
    float deviation = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int row = lane_index() + i * kLanes;
      is_visible[i] = shared.is_visible[row];
      own[i] = round > 0 ? shared.scores[feature][row] : int(hash(threadIdx.x * kOwn + i)) * 0x1p-31f;
      sum += own[i] * is_visible[i];
      count += is_visible[i];
    }
    const float inverse_count = rcp_approx(fmaxf(warp_sum(count), 1));
    const float mean = warp_sum(sum) * inverse_count;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float centred = (own[i] - mean) * is_visible[i];
      deviation += fabsf(centred);
      if (is_keys) own[i] = centred;  // softmax ignores what all keys share, but not what all queries share
    }
    deviation = warp_sum(deviation) * inverse_count;
    if (lane_index() == 0) shared.deviations[feature] = deviation;
    __syncthreads();

    // In each side's last round, the directions that scored it are its basis.
    if (round >= kRounds - 2) write_basis<T>(static_cast<Basis<D>*>(p.bases)[2 * blockIdx.x + is_keys], shared, mean);
    if (round == kRounds - 1) break;

    // Turn the scores into directions for the other side.
    orthonormalize(shared, own);
    find_directions<T>(shared);
    __syncthreads();
  }
}

#define KERNEL(T, D)                                                                                                 \
  extern "C" __global__ __launch_bounds__(kThreads) void regroup_basis_##T##_##D(const __grid_constant__ Params p) { \
    static_assert(sizeof(Shared<D>) <= 90 * 1024, "the launcher gives it 90 KiB of shared memory");                  \
    find_basis<T, D>(p);                                                                                             \
  }
KERNEL(bf16, 64)
KERNEL(bf16, 128)
KERNEL(fp16, 64)
KERNEL(fp16, 128)
